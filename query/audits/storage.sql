-- Growth by thread, in bytes of JSON before compression: in all, in the last day and in the last week.
SELECT thread_id, count(*) AS events, sum(size)::BIGINT AS bytes,
       coalesce(sum(size) FILTER (time > now() - INTERVAL 1 DAY), 0)::BIGINT AS bytes_last_day,
       coalesce(sum(size) FILTER (time > now() - INTERVAL 7 DAY), 0)::BIGINT AS bytes_last_week,
       max(time) AS updated
FROM (
    SELECT thread_id, time,
           coalesce(strlen(data), 0) + coalesce(strlen(metadata), 0) + coalesce(strlen(changes), 0) AS size
    FROM _rows
)
GROUP BY thread_id
ORDER BY bytes DESC, thread_id
