export PATH := $(PATH):$(HOME)/.cargo/bin

HOCKET := target/release/hocket

.PHONY: demo test lint bench build dependencies

# Compile, verify and run an allreduce: on the GPU if there is one, and otherwise on the CPU.
demo: build
	$(HOCKET) run allreduce_ring --ranks 4 --size 1MiB

test: dependencies
	HOCKET_CACHE=$(CURDIR)/target/kernels cargo test --workspace --locked

lint: dependencies
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings

# The table in docs/performance.md. Needs a GPU, and NCCL in HOCKET_NCCL or the loader's path.
bench: build
	$(HOCKET) bench allreduce,allgather,reduce_scatter,alltoall --ranks 2,4,8 \
		--dtype f32,bf16 --buffers plain,registered --vs nccl

build: dependencies
	cargo build --release --locked

dependencies:
	@tools/install-dependencies
