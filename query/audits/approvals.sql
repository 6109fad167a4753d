-- Who approved or rejected what, and whether they changed it.
SELECT thread_id, name, status, actor, decided, edited AS changed, params AS requested_params, approved_params, reason
FROM approvals
ORDER BY coalesce(decided, requested) DESC, thread_id, seq
