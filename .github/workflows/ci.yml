name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: debian:12
      # The lab cluster makes network namespaces, and its daemons need an init that reaps them.
      options: --privileged --init
    steps:
      - name: Install git and Python
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends \
            ca-certificates git python3 python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
