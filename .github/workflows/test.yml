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

  memory:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      - uses: ./
        with:
          plan: .github/memory.toml

  metal:
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      - run: xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: cargo test --locked
      - id: device
        name: Look for a Metal device, which a hosted runner need not have
        run: |
          if cargo run --locked -- machines --json | jq --exit-status '.machines[0].device == "metal"'; then
            echo "metal=true" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::This runner has no Metal device, so nothing ran on Metal."
          fi
      - if: steps.device.outputs.metal
        run: |
          cargo test --locked --features mlx
          cargo run --locked --release --features mlx -- doctor
          cargo run --locked --release --features mlx -- sweep --out metal
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: metal-sweep
          path: metal
