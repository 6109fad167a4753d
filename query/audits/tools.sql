-- Tool calls by name, with how many failed or have no result.
SELECT name, count(*) AS calls,
       count(*) FILTER (is_error OR regexp_matches(result, '^\s*(error|exception|traceback)\b', 'i')) AS errors,
       count(*) FILTER (result_seq IS NULL) AS unanswered,
       count(DISTINCT thread_id) AS threads, max(time) AS last_call
FROM tool_calls
GROUP BY name
ORDER BY calls DESC, name
