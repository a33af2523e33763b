"""The operator: watches feed a cache and a queue, and workers carry out what the policy plans."""
