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
