-- Each call to a model, with its tokens. A reply that a fork or a copy restates is no new call.
SELECT thread_id, min(seq) AS seq, min(time) AS time, arg_max(model, at_seq) AS model,
       arg_max(input_tokens, at_seq) AS input_tokens, arg_max(output_tokens, at_seq) AS output_tokens,
       CASE WHEN count(coalesce(v.input_tokens, v.output_tokens)) > 0
            THEN coalesce(arg_max(v.input_tokens, at_seq), 0) + coalesce(arg_max(v.output_tokens, at_seq), 0)
       END AS total_tokens,
       arg_max(id, at_seq) AS message_id
FROM _versions AS v
GROUP BY thread_id, v.seq, position
HAVING count(v.model) + count(v.input_tokens) + count(v.output_tokens) > 0 AND count(copied) = 0
