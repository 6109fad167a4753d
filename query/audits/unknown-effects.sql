-- Effects that were started and have no known outcome. One that is `started` may still be running.
SELECT thread_id, name, status, params, idempotency_key, attempts, started, error_class, error
FROM effects
WHERE status IN ('unknown', 'started')
ORDER BY status DESC, started, thread_id, seq
