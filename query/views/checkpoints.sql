-- One row for each LangGraph checkpoint, in every namespace and on every branch.
SELECT
    thread_id,
    seq,
    time,
    scope AS checkpoint_ns,
    data->>0 AS checkpoint_id,
    data->>1 AS parent_checkpoint_id,
    try_cast(metadata->>'step' AS BIGINT) AS step,
    metadata->>'source' AS source,
    metadata->>'run_id' AS run_id,
    metadata
FROM events
WHERE type = 'langgraph.checkpoint'
QUALIFY row_number() OVER (PARTITION BY thread_id, scope, data->>0 ORDER BY seq DESC) = 1
