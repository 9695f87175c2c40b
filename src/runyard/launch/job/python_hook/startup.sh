# Every bash of a job reads this first, as its BASH_ENV, and so does the text of `sh -c`. A shell that enters a
# folder of the project's code goes on in the run's copy of it. runyard_project.py does the same for Python.

_runyard_leave_the_original() {
  [ -r "${RUNYARD_PROJECT_FOLDERS-}" ] || return 0
  set -- "$(command pwd -P)" "${OLDPWD-}"
  while IFS= read -r _runyard_folder; do
    if [ "$1" = "$RUNYARD_PROJECT$_runyard_folder" ]; then
      command cd "$RUNYARD_PROJECT_COPY$_runyard_folder" && OLDPWD=$2
      return $?  # in a trap, a bare one gives the status from before the trap
    fi
  done < "$RUNYARD_PROJECT_FOLDERS"
} 2>/dev/null

cd() {
  if command cd "$@"; then
    _runyard_leave_the_original
    return $?
  fi 2>/dev/null
  set -- "$(command cd "$@" 2>&1)"  # whose message would name this file, and not the script
  echo "$0: ${BASH_LINENO:+line $BASH_LINENO: }cd: ${1##*: cd: }" >&2
  return 1
}

if [ -n "${BASH_VERSION-}" ]; then
  pushd() { command pushd "$@" && _runyard_leave_the_original; }
  export -f cd pushd _runyard_leave_the_original  # to outlast the BASH_ENV that `module` sets
  [ . -ef "${RUNYARD_PROJECT_COPY-}" ] || _runyard_leave_the_original
  if [ -r "${RUNYARD_PROJECT_BASH_ENV-}" ] && [ ! -o posix ]; then
    . "$RUNYARD_PROJECT_BASH_ENV"
  fi
fi
