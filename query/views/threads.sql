-- Each thread, with how many events it has and when the first and the last happened.
SELECT thread_id, count(*) AS events, max(seq) AS last_seq, min(time) AS created, max(time) AS updated,
       arg_max(type, seq) AS last_type, max(generation) AS generation
FROM _rows
GROUP BY thread_id
