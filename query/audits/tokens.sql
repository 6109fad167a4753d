-- Model calls and tokens by model and day.
SELECT time::DATE AS day, model, count(*) AS calls,
       sum(input_tokens)::BIGINT AS input_tokens, sum(output_tokens)::BIGINT AS output_tokens,
       sum(total_tokens)::BIGINT AS total_tokens
FROM model_calls
GROUP BY ALL
ORDER BY day DESC, total_tokens DESC, model
