-- One row a run, with its latest status, stop reason and error.
-- Heartbeats are not events, so a run whose worker died shows as running until another one takes it.
WITH changes AS (
    SELECT thread_id, seq, time, type, data, data->>'status' AS status
    FROM events
    WHERE scope = '@run'
)
SELECT
    thread_id,
    any_value(data->>'workflow') FILTER (type = 'run.started') AS workflow,
    arg_max(data->>'version', seq) FILTER (type IN ('run.started', 'run.migrated')) AS version,
    arg_max(status, seq) AS status,
    arg_max_null(data->>'stop_reason', seq) FILTER (status IS NOT NULL) AS stop_reason,
    arg_max(data->>'error_class', seq) AS error_class,
    arg_max(data->>'error', seq) AS error,
    arg_max(data->'input', seq) FILTER (type LIKE 'run.%' AND json_exists(data, '$.input')) AS input,
    any_value(data->'result') FILTER (type = 'run.completed') AS result,
    min(time) FILTER (type = 'run.started') AS started,
    max(time) AS updated,
    CASE WHEN arg_max(status, seq) IN ('completed', 'failed', 'cancelled')
        THEN max(time) FILTER (status IS NOT NULL) END AS finished,
    TRY_CAST(arg_max_null(data->>'due', seq) FILTER (status IS NOT NULL) AS TIMESTAMPTZ) AS due,
    count(*) FILTER (type = 'run.recovered') AS recoveries,
    any_value(data->>'parent') FILTER (type = 'run.started') AS parent,
    any_value(data->>'forked_from') FILTER (type = 'run.started') AS forked_from
FROM changes
GROUP BY thread_id
HAVING count(*) FILTER (type = 'run.started') > 0
