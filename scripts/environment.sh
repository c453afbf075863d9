# Shared by the scripts. Changes to the top of the checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# install_into FOLDER PIP_ARGUMENTS...: installs into a virtual environment, made if need be.
install_into() {
  local folder=$1
  shift
  [[ -x $folder/bin/pip ]] || "${PYTHON:-python3}" -m venv "$folder"
  echo "Installing $* into $folder (PyTorch may take a few minutes)"
  "$folder/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# Changes to a temporary folder that has the last commit in source/, and no compiled core.
enter_fresh_clone() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  git clone --quiet . "$scratch/source"
  cd "$scratch"
  unset PYTHONPATH
  export XDG_CACHE_HOME=$scratch/cache
}
