"""Studies that a config cannot say. Each module has `run(quick)`, `summarise(results)` and `draw(results)`."""
