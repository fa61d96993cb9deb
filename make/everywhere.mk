# The package inside other programs: libraries that use it, compilers, pip and other torches.
TORCHES ?= 2.11.0 2.13.0 2.14.1

.PHONY: test-clients test-slow test-torches

# The other libraries that the docs name. The first run downloads distilgpt2.
test-clients: $(INSTALLED)-clients
	$(BIN)/python -m pytest $(wildcard tests/clients/*.py) $(ARGS)

# Inductor, export with dynamic shapes, and installs that build from nothing.
test-slow: $(INSTALLED)-test
	$(PYTEST) --dist worksteal -m slow $(ARGS)

# `make test test-tooling` in an environment for each torch. All run, even if one fails.
test-torches:
	failed=; for torch in $(TORCHES); do \
		$(MAKE) --keep-going test test-tooling TORCH=$$torch VENV=build/venv-$$torch || failed="$$failed $$torch"; \
	done; test -z "$$failed" || { echo "failed on torch$$failed"; exit 1; }

$(INSTALLED)-clients: $(INSTALLED)-test
	$(BIN)/python -m pip install --quiet 'torch==$(TORCH)' --editable '.[clients]'
	touch $@
