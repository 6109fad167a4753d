-- Each erased thread: who erased it, when and why. `completed` is null while some of its bytes remain.
SELECT erasure_id, thread_id, generation, time, actor, reason, completed
FROM _erasures
