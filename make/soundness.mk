# The checks of docs/accuracy.md. They need the Debian packages that .ci/run installs.
.PHONY: soundness quick-soundness lanes accuracy dieharder sanitize large flat-memory

LONG = $(BIN)/python -m pytest --capture=no $(ARGS) tests/long

soundness: lanes accuracy dieharder sanitize large flat-memory

quick-soundness: $(INSTALLED)-test
	$(LONG)/lanes.py -k 'TestOther and (neon-gcc or lowered)'
	$(BIN)/python tools/dieharder.py normal32 --tests 0

lanes accuracy large: $(INSTALLED)-test
	$(LONG)/$@.py

flat-memory: $(INSTALLED)-test
	$(LONG)/flat_memory.py

dieharder: $(INSTALLED)-test
	$(BIN)/python -m pytest tests/long/dieharder_control.py
	$(BIN)/python tools/dieharder.py $(ARGS)

# Python is not built with the sanitizers, so their runtime is preloaded. It finds the C++ library's
# `throw` only if that is loaded too. Python and torch leak at exit: leaks are for flat-memory.
sanitize: $(INSTALLED)-test
	CXX=$(CURDIR)/tools/sanitized-g++ \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(LONG)/sanitizers.py tests/kernels/test_bindings.py tests/kernels/test_any_input.py tests/kernels/test_stream.py
