name: Tests and site

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  OMP_WAIT_POLICY: passive
  OPENBLAS_NUM_THREADS: 1
  PYTHONUTF8: 1

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - run: git config --global core.autocrlf false  # the stored fixtures must keep their bytes
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: runner.os != 'Windows'
        run: make test
      - if: runner.os == 'Windows'
        run: pip install -c constraints.txt -e ".[dev,site]"
      - if: runner.os == 'Windows'
        run: python -m pytest -m "not slow" --numprocesses=auto --dist=loadfile

  site:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 90
    concurrency: site
    permissions:
      contents: write
    env:
      REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make site ARGS="--repository $REPOSITORY"
      # Colab opens notebooks only from a branch, so the site goes to a branch and not to a Pages artifact.
      - name: Replace the branch gh-pages with the site
        working-directory: site/html
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh auth setup-git
          git init --quiet --initial-branch gh-pages
          git add --all
          git -c user.name="github-actions[bot]" -c user.email="41898282+github-actions[bot]@users.noreply.github.com" \
            commit --quiet --message "Build the site from $GITHUB_SHA"
          git push --force "$REPOSITORY" gh-pages
