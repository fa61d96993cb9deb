# The rest of docs/speed.md. `make bench` is in the Makefile.
.PHONY: bench-models cliffs chart

# The first run downloads distilgpt2.
bench-models: $(INSTALLED)-clients
	$(BIN)/python -m benchmarks.models $(ARGS)

cliffs: $(INSTALLED)
	$(BIN)/python -m benchmarks.cliffs $(ARGS)

# From the recorded runs. `--json`, given to `make bench-models` and `make bench`, records new ones.
chart: $(INSTALLED)
	$(BIN)/python -m benchmarks.chart docs/models.json docs/speed.json docs/speed.svg
