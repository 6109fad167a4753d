-- Every event of every thread.
SELECT thread_id, seq, time, type, actor, data::JSON AS data, metadata::JSON AS metadata,
       scope, parent, idempotency_key, generation
FROM _rows
