"""Every decision, as pure functions: what was observed and the time go in, a plan with reasons comes out."""
