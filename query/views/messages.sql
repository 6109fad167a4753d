-- Each message once, at the event that first held it and as it was last edited.
SELECT thread_id, seq, position, min(time) AS time,
       arg_max(role, at_seq) AS role, arg_max_null(content, at_seq) AS content,
       arg_max(name, at_seq) AS name, arg_max(id, at_seq) AS id,
       arg_min(scope, at_seq) AS scope, arg_min(channel, at_seq) AS channel,
       max(at_seq) FILTER (edited) AS edited_seq, arg_max(message, at_seq) AS message
FROM _versions
WHERE role IS NOT NULL
GROUP BY thread_id, seq, position
