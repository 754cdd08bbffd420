"""The linear algebra of the random effects: independent groups, processes in time, and several factors."""
