# Each target sets up what it needs, in a virtual environment inside the checkout.

PYTHON ?= python3
PORT ?= 6006
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= 2
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder -q
# The torch release that the tests are run with. pip takes a CPU build where one is offered.
PINS ?= torch==2.13.0
# The tests start hundreds of processes. Each module is compiled once, when it is first imported.
unexport PYTHONDONTWRITEBYTECODE
HUB_VENV ?= .venv-hub
HUB_MODELS ?= $(addprefix hub/,DistilBert GPT2 Llama Gemma T5 Whisper ViT ResNet ResNet-18)

.PHONY: demo test test-quick test-thorough test-gpu test-oldest pytest lint browser clean
.PHONY: benchmarks benchmark-hub benchmark-cure

# Without these, TensorFlow's start-up messages look like errors.
demo: export TF_CPP_MIN_LOG_LEVEL = 3
demo: export TF_ENABLE_ONEDNN_OPTS = 0
demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py --log-dir logs/demo
	@echo "Opening http://127.0.0.1:$(PORT)/#kerasdebug (Ctrl-C ends it)"
	@$(BIN)/python examples/open_when_ready.py "http://127.0.0.1:$(PORT)/#kerasdebug" &
	$(BIN)/tensorboard --logdir logs/demo --host 127.0.0.1 --port $(PORT)

test: lint pytest

# Tests run side by side, so a pool of threads in each would only spin against the others.
pytest: export OMP_NUM_THREADS = 1
pytest: $(VENV)/.test browser
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not thorough"
	KERAS_BACKEND=jax $(PYTEST) -m "every_backend and not thorough"
	KERAS_BACKEND=torch $(PYTEST) -m "every_backend and not thorough"
	for backend in tensorflow jax torch; do \
		STAND_IN_GPU=1 KERAS_BACKEND=$$backend $(PYTEST) -m "gpu and not thorough" tests/gpu \
			|| exit 1; done

test-quick: $(VENV)/.test
	$(PYTEST) -m "not slow and not browser and not thorough"

test-thorough: $(VENV)/.test browser
	KERAS_BACKEND=tensorflow $(PYTEST) -m thorough
	KERAS_BACKEND=jax $(PYTEST) -m "every_backend and thorough"
	KERAS_BACKEND=torch $(PYTEST) -m "every_backend and thorough"
	STAND_IN_GPU=1 KERAS_BACKEND=torch $(PYTEST) -m "gpu and thorough" tests/gpu

# The backends must be GPU builds: install those in the environment first.
test-gpu: $(VENV)/.test
	for backend in tensorflow jax torch; do \
		KERAS_BACKEND=$$backend $(BIN)/python -m pytest -q -rs -m gpu || exit 1; done

test-oldest:
	$(MAKE) pytest VENV=.venv-oldest PYTHON=$(or $(OLDEST_PYTHON),python3.10) \
		PINS="$$(grep -oE '"[a-z0-9-]+>=[0-9.]+"' setup.py | tr -d '"' | sed 's/>=/==/' | xargs)"

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# An installed Chromium, else the system's package, else Playwright's own download.
browser: $(VENV)/.test
	@test -n "$$CHROMIUM" || command -v chromium >/dev/null \
		|| { test "$$(id -u)" = 0 && apt-get update -qq \
			&& apt-get install -y -qq --no-install-recommends chromium fonts-liberation; } \
		|| $(BIN)/playwright install chromium

benchmarks: $(VENV)/.test browser
	$(BIN)/python -m pip install -q -e ".[benchmarks]"
	@for script in $$(grep -l __main__ benchmarks/*.py); do \
		$(BIN)/python -m benchmarks.$$(basename $$script .py) || exit 1; done

benchmark-hub: $(HUB_VENV)/.hub
	KERAS_BACKEND=tensorflow $(HUB_VENV)/bin/python -m benchmarks.accuracy healthy \
		--models $(HUB_MODELS) --targets jax torch mixed_float16 mixed_bfloat16
	$(HUB_VENV)/bin/python -m benchmarks.porting

benchmark-cure: $(HUB_VENV)/.hub
	KERAS_BACKEND=tensorflow $(HUB_VENV)/bin/python -m benchmarks.cure resnet18 distilgpt2

clean:
	rm -rf .venv .venv-oldest .venv-hub build dist *.egg-info .*_cache .hypothesis

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[demo]"
	touch $@

# The tests of recordings use the oldest Keras too, in processes of their own.
$(VENV)/.test: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[jax,torch,onnx,litert,keras2,test,lint]" $(PINS)
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(VENV)/oldest-keras keras==3.10.0
	touch $@

# This keras-hub doesn't import with Keras 3.16. Its backbones work without tensorflow-text,
# which would choose the version of TensorFlow.
$(HUB_VENV)/.hub: setup.py
	$(PYTHON) -m venv $(HUB_VENV)
	$(HUB_VENV)/bin/python -m pip install -q -e ".[jax,torch,litert,benchmarks]" $(PINS) \
		keras==3.15.1 regex sentencepiece tokenizers transformers
	$(HUB_VENV)/bin/python -m pip install -q --no-deps keras-hub==0.32.0
	touch $@
