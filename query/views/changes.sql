-- What each event did to each channel.
SELECT thread_id, seq, time, type, actor, scope, change.channel, change.op, change.path,
       CASE WHEN change.op <> 'remove' THEN coalesce(change.value, 'null'::JSON) END AS value, position
FROM (
    SELECT thread_id, seq, time, type, actor, scope, unnest(steps) AS change, unnest(range(len(steps))) AS position
    FROM (
        SELECT *, from_json(changes, '[{"channel": "VARCHAR", "op": "VARCHAR", "path": "JSON", "value": "JSON"}]') AS steps
        FROM _rows
        WHERE changes IS NOT NULL
    )
)
