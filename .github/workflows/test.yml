name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
        with:
          components: clippy, rustfmt
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  metal:
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      - run: xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: cargo test --locked
      - run: cargo test --locked --features mlx
      - run: cargo run --locked --release --features mlx -- sweep --out metal
      - name: Check that the sweep ran on Metal
        run: jq --exit-status 'all(.arms[]; .engine.device == "Metal")' metal/manifest.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: metal-sweep
          path: metal
