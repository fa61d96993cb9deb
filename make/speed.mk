# The rest of docs/speed.md. `make bench` is in the Makefile.
.PHONY: bench-models cliffs chart

# The first run downloads distilgpt2.
bench-models: $(INSTALLED)-clients
	$(BIN)/python -m benchmarks.models $(ARGS)

cliffs: $(INSTALLED)
	$(BIN)/python -m benchmarks.cliffs $(ARGS)

# From the recorded run. `make bench ARGS="--json docs/speed.json"` records a new one.
chart: $(INSTALLED)
	$(BIN)/python -m benchmarks.chart docs/speed.json docs/speed.svg
