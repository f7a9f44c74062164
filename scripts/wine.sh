#!/usr/bin/env bash
# Run the Windows tests on real Windows Python under Wine. Arguments go to pytest.
# Needs micromamba, a .venv from `make`, and Debian's wine, wine64 and gcc-mingw-w64-x86-64.
# WINE_FOLDER keeps the Windows installation (about 3 GB) between runs.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=${WINE_FOLDER:-$PWD/.venv/wine}
export WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml="
export KMP_AFFINITY=disabled  # torch's OpenMP would ask for the NUMA layout, which Wine 8 cannot tell
export HF_HUB_DOWNLOAD_TIMEOUT=600 HF_HUB_ETAG_TIMEOUT=600  # a much longer one overflows on Windows
export HF_HUB_DISABLE_SYMLINKS=1  # Wine 8 says that it has made a link, and makes none
python=$WINEPREFIX/drive_c/python
trap 'wineserver -k || true' EXIT

if [ ! -e "$folder/ready" ]; then
    mkdir -p "$folder"
    winecfg -v win10
    micromamba create --yes --quiet --prefix "$python" --platform win-64 --channel conda-forge python=3.11 vcomp14

    # Rust's standard library wants this function, and Wine 8 lacks its DLL.
    x86_64-w64-mingw32-gcc -shared -x c - -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" -ladvapi32 <<'C'
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return SystemFunction036(data, size); }
C

    # uv, unlike pip, resolves for another system's markers.
    .venv/bin/python -m pip install --quiet --target "$folder/uv" uv
    "$folder/uv/bin/uv" pip install --quiet --system-certs --target "$python/Lib/site-packages" --only-binary :all: \
        --python-platform x86_64-pc-windows-msvc --python-version 3.11 --constraints constraints.txt \
        --requirements pyproject.toml pytest

    # As on a reader's machine, python.exe is then a virtual environment's launcher.
    wine "$python/python.exe" -m venv --system-site-packages --without-pip 'C:\venv' </dev/null 2>&1 | cat
    cp -r "$python/Lib/site-packages/share" "$WINEPREFIX/drive_c/venv"  # Jupyter's templates
    touch "$folder/ready"
fi

# Python under Wine needs pipes, not a terminal or a file.
true | WINEPATH='C:\python;C:\python\Library\bin' WORKBENCH_CACHE='C:\cache' \
    wine 'C:\venv\Scripts\python.exe' -m pytest -p no:cacheprovider "${@:-tests/platforms/test_windows.py}" 2>&1 | cat
