-- One row for each question that a LangGraph node asked with interrupt(). Its status is open, answered,
-- or closed if the thread went on and no answer was saved.
WITH batches AS (
    SELECT
        thread_id, seq, time, scope,
        data->>0 AS checkpoint_id,
        data->>1 AS task_id,
        data->>2 AS task_path,
        (metadata->>'answers') = 'true' AS answers,
        json_extract(data, '$[*]') AS fields
    FROM events
    WHERE type = 'langgraph.writes' AND regexp_matches(data::VARCHAR, '"__(interrupt|resume|error)__"')
), writes AS (
    -- After three leading fields, each write is an index, a channel and a value. These channels have fixed indexes.
    SELECT
        * EXCLUDE (fields),
        fields[list_filter(range(4, len(fields), 3), lambda i: fields[i]::VARCHAR = '-1')[1] + 2] IS NOT NULL AS failed,
        fields[list_filter(range(4, len(fields), 3), lambda i: fields[i]::VARCHAR = '-3')[1] + 2] AS asked,
        fields[list_filter(range(4, len(fields), 3), lambda i: fields[i]::VARCHAR = '-4')[1] + 2] AS resume
    FROM batches
), raised AS (
    SELECT
        thread_id, seq, time, scope, checkpoint_id, task_id, task_path,
        coalesce(json_array_length(resume), 0) AS earlier_answers,
        unnest(CASE WHEN json_type(asked) = 'ARRAY' THEN json_extract(asked, '$[*]') ELSE [asked] END) AS question
    FROM writes
    WHERE asked IS NOT NULL
), questions AS (
    -- A subgraph's question is raised again, with the same id, by each graph around it.
    SELECT
        * EXCLUDE (question),
        question->>'id' AS interrupt_id,
        CASE WHEN json_exists(question, '$.id') THEN question->'value' ELSE question END AS value,
        coalesce(question->>'id', checkpoint_id || task_id || earlier_answers) AS identity
    FROM raised
), used AS (
    SELECT q.thread_id, q.identity, w.seq, w.time, w.resume->(q.earlier_answers::BIGINT) AS answer, 0 AS rank
    FROM (
        SELECT * FROM questions QUALIFY len(scope) = max(len(scope)) OVER (PARTITION BY thread_id, identity)
    ) AS q
    JOIN writes AS w USING (thread_id, scope, checkpoint_id, task_id)
    WHERE json_array_length(w.resume) > q.earlier_answers
), given AS (
    -- Stored, but the node has not finished with it yet.
    SELECT q.thread_id, q.identity, w.seq, w.time, w.resume AS answer, 1 AS rank
    FROM questions AS q
    JOIN writes AS w USING (thread_id, scope, checkpoint_id)
    WHERE w.answers AND w.seq > q.seq AND NOT EXISTS (
        SELECT 1 FROM writes AS later
        WHERE (later.thread_id, later.scope, later.checkpoint_id) = (w.thread_id, w.scope, w.checkpoint_id)
            AND later.seq > w.seq AND (later.failed OR later.asked IS NOT NULL)
    )
), answers AS (
    SELECT * FROM (SELECT * FROM used UNION ALL SELECT * FROM given)
    QUALIFY row_number() OVER (PARTITION BY thread_id, identity ORDER BY rank, seq) = 1
), passed AS (
    SELECT DISTINCT q.thread_id, q.identity
    FROM questions AS q
    JOIN checkpoints AS c
        ON (c.thread_id, c.checkpoint_ns, c.parent_checkpoint_id) = (q.thread_id, q.scope, q.checkpoint_id)
)
SELECT
    q.thread_id,
    q.seq,
    q.time,
    q.interrupt_id,
    nullif(regexp_extract(q.task_path, '^~__pregel_pull, (.*)$', 1), '') AS node,
    q.value,
    CASE WHEN a.seq IS NOT NULL THEN 'answered' WHEN p.identity IS NOT NULL THEN 'closed' ELSE 'open' END AS status,
    a.answer,
    a.seq AS answered_seq,
    a.time AS answered_time,
    q.scope AS checkpoint_ns,
    q.checkpoint_id
FROM questions AS q
LEFT JOIN answers AS a ON (a.thread_id, a.identity) = (q.thread_id, q.identity)
LEFT JOIN passed AS p ON (p.thread_id, p.identity) = (q.thread_id, q.identity)
QUALIFY row_number() OVER (PARTITION BY q.thread_id, q.identity ORDER BY len(q.scope) DESC, q.seq) = 1
