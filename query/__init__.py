"""The audit table and the SQL views over it."""
