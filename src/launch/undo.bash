# shellcheck shell=bash disable=SC2154,SC2317
# Under --plan and --dry-run, this comes before prelude.bash. A launch script empties its log before it
# trains, so the files that it is about to empty are copied to undo/kept, under their whole paths, for
# restore_emptied_files(). Nothing else is undone: other programs may be at work in the same folders.

_bevatron_keep() {
  [[ -f $1 && -s $1 && $1 != /dev/* && $1 != /proc/* && $1 != "$BEVATRON_RUN"/* ]] || return 0
  local _copy
  _copy=$(command realpath -- "$1" && echo .) || return 0 # The name may end in a line feed.
  _copy=$BEVATRON_RUN/undo/kept${_copy%??}
  [[ ! -f $_copy ]] || return 0
  (($(command stat -L -c %s -- "$1") <= 1 << 28)) && command mkdir -p -- "${_copy%/*}" &&
    command cp -p -- "$1" "$BEVATRON_RUN/undo/$BASHPID" &&
    command mv -- "$BEVATRON_RUN/undo/$BASHPID" "$_copy" && return 0
  _bevatron_say "the script overwrites $1, which is too large to be kept"
}

# The files that the next command replaces by a redirection. Bash writes a space after each operator.
_bevatron_keep_targets() {
  local _arguments=("$@") _command=${BASH_COMMAND//>| /> } _text
  [[ $_command != *'<<'* ]] || _command=${_command%%$'\n'*} # The rest is a here-document.
  [[ $_command != *'>&'[!0-9-]* ]] || _command=${_command//>&/> }
  _command=${_command//>> / }
  while [[ $_command == *'> '* ]]; do
    _command=${_command#*> }
    case $_command in
      \"*\"*) _text=${_command#?} && _text=\"${_text%%\"*}\" ;;
      \'*\'*) _text=${_command#?} && _text=\'${_text%%\'*}\' ;;
      *) _text= ;;
    esac
    _command=${_command#"$_text"}
    _text+=${_command%% *}
    _bevatron_expand
    _bevatron_keep "$_text"
  done
}

_bevatron_tee() {
  local _word IFS=' '
  if [[ " $* " != *' -'@(a|ai|ia|-append)' '* ]]; then
    for _word; do _bevatron_keep "$_word"; done
  fi
  command tee "$@"
}

# Scripts that start afresh delete the last run's checkpoints.
_bevatron_rm() {
  local _word
  for _word; do
    [[ $_word != -* && (-d $_word || $_word == *latest_checkpointed_iteration.txt) ]] || continue
    [[ -n $(command find "$_word" -maxdepth 4 -name latest_checkpointed_iteration.txt -print \
      -quit 2>/dev/null) ]] || continue
    _bevatron_say "the rm of $_word is left out, since it would delete checkpoints"
    return 0
  done
  command rm "$@"
}

function rm { { local - && set +x; } 2>/dev/null; _bevatron_rm "$@" || return; }
function tee { { local - && set +x; } 2>/dev/null; _bevatron_tee "$@" || return; }
