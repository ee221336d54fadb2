# shellcheck shell=bash disable=SC2154,SC2317
# Under --plan, this comes before prelude.bash. It notes what the script's commonest commands are about
# to change, for undo_changes() to put back: undo/kept has the old files under their whole paths, and
# undo/made lists the new paths.

# Fails if $1 exists and cannot be put back.
_bevatron_keep() {
  local _file=$1 _copy
  [[ $_file == /* ]] || _file=$PWD/$_file
  [[ -n $1 && $_file != /dev/* && $_file != /proc/* && $_file != "$BEVATRON_RUN"/* ]] || return 0
  _file=$(command realpath -m -- "$_file") || return # One name for each file.
  _copy=$BEVATRON_RUN/undo/kept$_file
  [[ ! -f $_copy ]] || return 0
  if [[ ! -e $_file && ! -L $_file ]]; then
    builtin printf '%s\0' "$_file" >>"$BEVATRON_RUN/undo/made"
    return 0
  fi
  [[ -f $_file ]] && (($(command stat -L -c %s -- "$_file") <= 1 << 28)) &&
    command mkdir -p -- "${_copy%/*}" && command cp -p -- "$_file" "$_copy.bevatron-part" &&
    command mv -- "$_copy.bevatron-part" "$_copy"
}

# To append to a file loses nothing of it.
_bevatron_keep_if_new() { [[ -e $1 ]] || _bevatron_keep "$1"; }

# The files to which the command in _text redirects. Bash writes a space after each operator.
_bevatron_keep_targets() {
  local _command=${_text//>| /> } _text _keep
  [[ $_command != *'<<'* ]] || _command=${_command%%$'\n'*} # The rest is a here-document.
  [[ $_command != *'>&'[!0-9-]* ]] || _command=${_command//>&/> }
  while [[ $_command == *'> '* ]]; do
    _keep=_bevatron_keep
    [[ ${_command%%> *} != *\> ]] || _keep=_bevatron_keep_if_new
    _command=${_command#*> }
    case $_command in
      \"*\"*) _text=${_command#?} && _text=\"${_text%%\"*}\" ;;
      \'*\'*) _text=${_command#?} && _text=\'${_text%%\'*}\' ;;
      *) _text= ;;
    esac
    _command=${_command#"$_text"}
    _text+=${_command%% *}
    _bevatron_expand
    "$_keep" "$_text"
  done
}

# Runs rm or mv only if all that it would take away can be put back.
_bevatron_take() {
  local _operands=() _word
  for _word in "${@:2}"; do [[ $_word == -* ]] || _operands+=("$_word"); done
  if [[ $1 == mv && ${#_operands[@]} -gt 1 && -d ${_operands[-1]} ]]; then
    local _folder=${_operands[-1]}
    unset '_operands[-1]'
    for _word in "${_operands[@]}"; do _operands+=("$_folder/${_word##*/}"); done
  fi
  for _word in ${_operands[@]+"${_operands[@]}"}; do
    [[ ! -L $_word ]] && _bevatron_keep "$_word" && continue
    _bevatron_say "a plan leaves $_word as it is, though the script would $1 it"
    return 0
  done
  command "$@"
}

_bevatron_write() {
  local _word _last=${*: -1} _keep=_bevatron_keep
  [[ $1 != touch && " $* " != *" -a "* && " $* " != *" --append "* || $1 == cp ]] ||
    _keep=_bevatron_keep_if_new
  for _word in "${@:2}"; do
    [[ $_word != -* ]] || continue
    case $1 in
      mkdir)
        while [[ ! -e $_word && -n $_word ]]; do
          _bevatron_keep "$_word"
          [[ $_word == */* ]] || break
          _word=${_word%/*}
        done
        ;;
      cp)
        [[ -d $_last ]] || _word=
        _bevatron_keep "$_last${_word:+/${_word##*/}}"
        ;;
      sed) [[ " $*" != *" -i"* && " $*" != *" --in-place"* || ! -f $_word ]] || _bevatron_keep "$_word" ;;
      *) "$_keep" "$_word" ;;
    esac
  done
  command "$@"
}

function rm { { local - && set +x; } 2>/dev/null; _bevatron_take rm "$@" || return; }
function mv { { local - && set +x; } 2>/dev/null; _bevatron_take mv "$@" || return; }
function cp { { local - && set +x; } 2>/dev/null; _bevatron_write cp "$@" || return; }
function sed { { local - && set +x; } 2>/dev/null; _bevatron_write sed "$@" || return; }
function tee { { local - && set +x; } 2>/dev/null; _bevatron_write tee "$@" || return; }
function touch { { local - && set +x; } 2>/dev/null; _bevatron_write touch "$@" || return; }
function mkdir { { local - && set +x; } 2>/dev/null; _bevatron_write mkdir "$@" || return; }
