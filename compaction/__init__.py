"""The batch job: merge, export and delete what is covered."""
