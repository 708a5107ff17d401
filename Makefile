PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test manual peers

demo: .venv/core
	$(BIN)/calibrant demo

test: .venv/test
	$(BIN)/python -m pytest $(ARGS)

manual: .venv/manual
	$(BIN)/python tools/manual.py
	$(BIN)/zensical build --strict --clean

peers: benchmarks/peer_environment/requirements.txt
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/python -m pip install --quiet -r $<

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e .
	@touch $@

.venv/manual: .venv/core
	$(BIN)/python -m pip install --quiet -e ".[manual]"
	@touch $@

.venv/test: .venv/core
	$(BIN)/python -m pip install --quiet -e ".[test]"
	@touch $@
