# Each environment in environments/ is built into .venvs/ when a target first needs it.
PYTHON ?= python3
LATEST := .venvs/latest/bin

.PHONY: demo test lint bench scores clean system-packages
.PRECIOUS: .venvs/%/ready

demo: .venvs/demo/ready
	.venvs/demo/bin/rollbook train ppo CartPole-v1

test: lint system-packages .venvs/pinned/ready .venvs/base/ready
	$(LATEST)/python tests/everywhere.py .venvs/latest .venvs/pinned .venvs/base

lint: .venvs/latest/ready
	$(LATEST)/ruff check .
	$(LATEST)/ruff format --check .
	$(LATEST)/mypy

bench: .venvs/latest/peers .venvs/pinned/ready
	$(LATEST)/python -m benchmarks $(ROWS)

scores: .venvs/latest/ready
	$(LATEST)/python -m scores $(ROWS)

# EnvPool needs Qt 5 for Procgen and EGL for pixels. Ray's tests need `ip` for their namespace.
system-packages:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null \
		&& ! dpkg -s libqt5gui5 libegl1 libgl1-mesa-dri iproute2 >/dev/null 2>&1; then \
		apt-get update -qq && apt-get install -qq -y --no-install-recommends libqt5gui5 libegl1 libgl1-mesa-dri iproute2; \
	fi

clean:
	rm -rf .venvs

.venvs/%/ready: environments/%.txt pyproject.toml
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/python -m pip install --quiet --upgrade pip
	.venvs/$*/bin/python -m pip install --quiet --requirement $<
	touch $@

.venvs/latest/peers: .venvs/latest/ready environments/peers.txt
	$(LATEST)/python -m pip install --quiet --requirement environments/peers.txt
	touch $@
