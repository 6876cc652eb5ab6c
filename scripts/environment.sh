# Sourced by the other scripts. `prepare [EXTRA...]` makes .venv if it is missing, installs genloop
# there for this machine, and puts it on PATH. It does nothing more until pyproject.toml changes.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

fail() {
  echo "genloop: $*" >&2
  exit 1
}

# The bundled server needs NumPy 1, which has no wheels past Python 3.12.
find_python() {
  for python in ${PYTHON:-python3 python3.12 python3.11}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  fail "Python 3.11 or 3.12 is needed. Install one, or set PYTHON to its path."
}

# CUDA 13 needs driver 580.
runtime_extra() {
  local driver
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || driver=
  driver=${driver%%.*}
  if [[ $driver =~ ^[0-9]+$ ]] && ((driver >= 580)); then echo cuda13; else echo cpu; fi
}

prepare() {
  local runtime extras stamp python
  runtime=$(runtime_extra)
  extras=$(IFS=,; echo "server,$runtime${*:+,$*}")
  # The stamp is written last, so an interrupted install is taken up again.
  stamp=$venv/.installed-$extras-$({ echo "$root"; cat "$root/pyproject.toml"; } | cksum | cut -d' ' -f1)
  if [[ ! -e $stamp ]]; then
    if ! "$venv/bin/python" -m pip --version &>/dev/null; then
      python=$(find_python) || exit
      echo "Making $venv" >&2
      "$python" -m venv "$venv" >&2 || fail "$python cannot make $venv. On Debian, install python3-venv."
    fi
    if [[ -e $venv/.runtime && $(<"$venv/.runtime") != "$runtime" ]]; then
      # The two packages overwrite each other's files, so neither can stay.
      rm -f "$venv"/.installed-*
      "$venv/bin/python" -m pip uninstall -qq -y onnxruntime onnxruntime-gpu >&2
    fi
    echo "$runtime" >"$venv/.runtime"
    echo "Installing genloop[$extras]; pip's log is $venv/install.log" >&2
    # Python compiles the few modules that are used when it first imports them.
    "$venv/bin/python" -m pip install --no-compile -e "$root[$extras]" 2>&1 |
      tee "$venv/install.log" |
      sed -un 's/^Collecting \([A-Za-z0-9_.-]*\).*/ \1/p; s/^Installing collected.*/ .../p' |
      while IFS= read -r name; do printf %s "$name" >&2; done ||
      fail "pip failed: $(grep -m1 '^ERROR' "$venv/install.log")"
    echo >&2
    touch "$stamp"
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
