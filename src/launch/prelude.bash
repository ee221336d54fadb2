# shellcheck shell=bash disable=SC2016,SC2154,SC2164,SC2317
# Every bash of a launch script reads this first. It lets the script do without Megatron's files and
# without the Python that it names, and never evaluates any of the script's own text.
#
# A trap looks at each command before it runs. Where the command needs help, a function takes the
# place of its first word, for that one command. All others run as they would without bevatron.
#
# The session sets _bevatron_entry_points, and _bevatron_trains to 1 or 0. These functions must work
# under any of the script's options, and leave $_ and BASH_REMATCH alone.

_bevatron_start=$PWD
_bevatron_caught=

_bevatron_say() { builtin printf 'm\nbevatron run: %s\n\0' "$1" >>"$BEVATRON_RUN/journal"; }

# Sets _code to the command with the text $3 in line $2 of the script $1, and to those after it as far
# as the next `if` or `fi`, joined by semicolons and without their messages.
_bevatron_read_code() {
  local _file=$1 _lead
  [[ $_file == /* || ! -f $_bevatron_start/$_file ]] || _file=$_bevatron_start/$_file
  [[ -f $_file ]] || _file=-
  _code=$(command sed -nE -e 's/^[[:space:]]*(#.*)?//' \
    -e "s/(>&2 )?(echo|printf)( -e)? +(\"[^\"]*\"|'[^']*')/echo/g" -e "$2,+12p" -- "$_file" \
    <<<"${BASH_EXECUTION_STRING-}")
  _code=${_code//$'\\\n'/ }
  _code=${_code//$'\t'/ }
  _code="${_code//$'\n'/;};"
  _lead=${_code%%"$3"*}
  [[ $_lead == "$_code" || $_lead != *\;* ]] || _code=${_code#"${_lead%;*};"}
  _code=${_code%%[; ]fi[; ]*}
  _code=${_code%%[; ]elif *}
  _code=${_code%%;if *}
}

# Whether _code begins with a test, or another command, whose failure only ends the script. One that
# decides what to make, clone or resume must be told the truth.
_bevatron_is_guard() {
  local _stop='[; {]*((echo|printf|log[a-z_]*)[^;]*[; ]+)*(exit|die|fail|fatal|error|abort)\b'
  # Under -e, also a test that stands alone, unless it is a function's answer.
  local _alone='^ *(\[\[? [^]!;][^]|;]*\]\]?|test [^;&|!]*) *;[; ]*([^;} ]|$)'
  command grep -qE -e "^[^;]*! [^;]*(;[; ]*then|&&)$_stop" \
    -e "^[^;!]*(\\|\\||;[; ]*then.*[; ]else)$_stop" <<<"$_code" ||
    { [[ ${_bevatron_options-} == *e* ]] && command grep -qE "$_alone" <<<"$_code"; }
}

# Whether the script has a plan of its own for the failure of the command that _code begins with.
_bevatron_has_fallback() {
  [[ ${_code%%;*} == *'||'* || " ${_code%%;*}" == *' if '* ]] && ! _bevatron_is_guard
}

# Whether $1 is the folder of Megatron's code, by its own name or by that of a variable that holds it.
_bevatron_is_checkout() {
  local _folder=${1%/} _name
  _name=${_folder##*/}
  _name=${_name,,}
  case ${_name%-[0-9][0-9.][0-9][0-9.]*} in
    megatron[-_]lm | megatron[-_]deepspeed | pai-megatron-patch) return 0 ;;
  esac
  for _name in MEGATRON{,_LM,_DEEPSPEED,_PATCH}_{DIR,PATH,ROOT,HOME,REPO}; do
    [[ -n $_folder && ${!_name-} == "$_folder" ]] && return 0
  done
  return 1
}

_bevatron_is_entry() {
  local _entry
  for _entry in "${_bevatron_entry_points[@]}"; do [[ /$1 != */"$_entry" ]] || return 0; done
  return 1
}

_bevatron_mentions_entry() {
  local _entry
  for _entry in "${_bevatron_entry_points[@]}"; do [[ $1 != *"${_entry##*/}"* ]] || return 0; done
  return 1
}

# Whether $1 is the path of a program that has a shim. A real srun or mpirun needs its path.
_bevatron_names_program() {
  [[ $1 == */* && $1 != *[!A-Za-z0-9_./+@-]* && $1 != "$BEVATRON_RUN"/* && ! -d $1 ]] || return 1
  case ${1##*/} in
    python | python[0-9] | python[0-9].[0-9] | python[0-9].[0-9][0-9]) return 0 ;;
    srun | mpirun | mpiexec | sbatch | scontrol | nvidia-smi) ((!_bevatron_trains)) || return 1 ;;
  esac
  [[ -L $BEVATRON_RUN/bin/${1##*/} ]]
}

# Sets _path to a stand-in, if it names something absent that bevatron takes the place of.
_bevatron_substitute() {
  [[ -n $_path && ! -e $_path ]] || return 0
  if _bevatron_is_entry "$_path"; then
    _path=$BEVATRON_RUN/bash_env
  elif _bevatron_is_checkout "$_path"; then
    _path=$BEVATRON_RUN/bin
  elif _bevatron_names_program "$_path"; then
    _path=$BEVATRON_RUN/bin/python
  fi
}

# No function can replace [[, so the script's copy has this for such operands. $1 and $2 are their
# line and column.
_bevatron_tested() {
  { local - && set +x; } 2>/dev/null
  local _path=$_bevatron_path _code
  _bevatron_substitute
  if [[ $_path != "$_bevatron_path" ]]; then
    _bevatron_read_code "${BASH_SOURCE[1]-}" "$1" "_bevatron_tested $1 $2)"
    _bevatron_is_guard || _path=$_bevatron_path
  fi
  builtin printf %s "$_path"
}

_bevatron_test() {
  local _words=() _path _before=
  for _path; do
    [[ $_before != -[defrsx] ]] || _bevatron_substitute
    _words+=("$_path")
    _before=$_path
  done
  builtin "${_words[@]}"
}

# To stay where it is would turn the script's relative paths on other files. So an absent checkout
# becomes an empty folder: in its place for training, whose outputs must last, and else a passing one.
_bevatron_enter() {
  local _folder=${*: -1}
  if (($# > 1)) && [[ ! -e $_folder ]] && _bevatron_is_checkout "$_folder"; then
    [[ $_folder == /* ]] || _folder=$PWD/$_folder
    if ((_bevatron_trains)); then
      command mkdir -p -- "$_folder" && _bevatron_say "made the empty folder $_folder to work in"
    else
      _folder=$BEVATRON_RUN/absent/${_folder//..\//}
      command mkdir -p -- "$_folder" && set -- "$1" "$_folder"
    fi
  fi
  builtin "$@"
}

# Runs a command with the shim in place of the first program that it names by a path. Calls that are
# no training still reach that program, since its folder then leads PATH.
_bevatron_with_shim() {
  local _words=() _shim
  while (($# > 0)) && ! _bevatron_names_program "$1"; do
    _words+=("$1")
    shift
  done
  if (($# > 0)); then
    _shim=$BEVATRON_RUN/bin/${1##*/}
    [[ -L $_shim ]] || command ln -sf python "$_shim"
    _words+=(env "PATH=${1%/*}:$PATH" "$_shim")
    shift
  fi
  command "${_words[@]}" "$@"
}

# Turns _text into the words that bash will most likely make of it. What cannot be told becomes "?".
_bevatron_expand() {
  local _rest=${_text//[\"\']/} _inner _name _value
  _text=
  while [[ $_rest == *\$* ]]; do
    _text+=${_rest%%\$*}
    _rest=${_rest#*\$}
    if [[ $_rest == \{*\}* ]]; then
      _inner=${_rest%%\}*}
      _inner=${_inner#?}
      _rest=${_rest#*\}}
    else
      _inner=${_rest%%[!A-Za-z0-9_]*}
      _rest=${_rest#"$_inner"}
    fi
    _name=${_inner%%[!A-Za-z0-9_]*}
    _value='?'
    if [[ $_name == [1-9] ]]; then
      _value=${_arguments[_name - 1]-}
    elif [[ $_name == [A-Za-z]* && $_name != *RANDOM ]]; then
      _value=${!_name-}
    fi
    case ${_inner#"$_name"} in
      '') ;;
      '[@]' | '[*]') [[ $_name == [A-Za-z]* ]] && _name+='[*]' && _value=${!_name-} ;;
      :[-=]*) [[ -n $_value ]] || { _value= && _rest=${_inner#*:?}$_rest; } ;;
      *) _value='?' ;;
    esac
    _text+=$_value
  done
  _text=" $_text$_rest"
  _text=${_text// \~\// ${HOME-}/}
  _text=${_text# }
}

# Gives the next command to the function $2, if its first word is $1. A function may be named like a
# path, and is then found before the file. The script's own functions stay.
_bevatron_catch() {
  ! builtin declare -F "$1" >/dev/null || return 0
  _bevatron_caught=$1
  eval "function $1 { { local - && set +x; } 2>/dev/null; $2 $1 \"\$@\" || return; }"
}

# A Python that exists is left alone, unless it may be about to train.
_bevatron_catch_programs() {
  local - _word _wrapper='' IFS=$' \t\n'
  set -f
  for _word in $_text; do
    case $_word in
      exec | env | nohup | timeout | nice | ionice | stdbuf | setsid | taskset)
        _wrapper=${_wrapper:-$_word}
        ;;
      -* | *=* | [0-9]*) ;;
      *)
        if _bevatron_names_program "$_word"; then
          if [[ ! -e $_word || ${_word##*/} != python* || $_text == *[?*\`]* ||
            $_text == *' -m '@(torch.distributed|deepspeed)* ]] ||
            _bevatron_mentions_entry "$_text"; then
            _bevatron_catch "${_wrapper:-$_word}" _bevatron_with_shim
          fi
          return
        fi
        # The word is another program, unless it is the value of an assignment or an option.
        [[ -z $_wrapper && $BASH_COMMAND != [A-Za-z_]*=* ]] && return
        [[ -n $_wrapper ]] && builtin type -P "$_word" >/dev/null && return
        ;;
    esac
  done
}

# An environment that is not there need not be activated.
_bevatron_lacks_environment() {
  local _file=${_text#* }
  _file=${_file%% *}
  case $_text in
    'source '* | '. '*) [[ ! -e $_file && ($_file == */activate || $_file == */conda.sh) ]] ;;
    module\ * | conda\ *activate* | mamba\ *activate* | micromamba\ *activate*)
      ! builtin type "${_text%% *}" >/dev/null
      ;;
    *) false ;;
  esac
}

# $1 and $2 are the file and line of the command, and the rest the script's arguments.
_bevatron_inspect() {
  local _arguments=("${@:3}") _text=$BASH_COMMAND _name=${BASH_COMMAND%% *} _code
  _bevatron_expand
  case $_name in
    \[ | test)
      [[ ${BASH_COMMAND,,}${_text,,} == *@(megatron|python|torchrun|deepspeed|.py)* ]] || return 0
      _bevatron_read_code "$1" "$2" "$BASH_COMMAND"
      ! _bevatron_is_guard || _bevatron_catch "$_name" _bevatron_test
      ;;
    cd | pushd)
      [[ ${BASH_COMMAND,,}${_text,,} == *megatron* ]] || return 0
      _bevatron_read_code "$1" "$2" "$BASH_COMMAND"
      _bevatron_has_fallback || _bevatron_catch "$_name" _bevatron_enter
      ;;
    source | . | module | conda | mamba | micromamba)
      _bevatron_lacks_environment || return 0
      _bevatron_read_code "$1" "$2" "$BASH_COMMAND"
      ! _bevatron_has_fallback || return 0
      _bevatron_say "'$_text' is left out, since this machine lacks it"
      _bevatron_catch "$_name" :
      ;;
    *) [[ $_text != */* ]] || _bevatron_catch_programs ;;
  esac
}

# Runs before each command, so it must be quick. It fails if the command needs a closer look.
_bevatron_is_plain() {
  [[ -n ${BEVATRON_RUN-} && ${FUNCNAME[1]-} != _bevatron_* ]] || return 0
  # Scripts activate environments, which go to the front of PATH.
  [[ ${PATH-} == "$BEVATRON_RUN/bin:"* ]] || PATH=$BEVATRON_RUN/bin:${PATH-}
  [[ -z ${_bevatron_caught-} ]] || return 1
  case $BASH_COMMAND in
    *'> '*) return 1 ;;
    \[*\ -[defrsx]\ * | test\ *-[defrsx]\ *) return 1 ;;
    \[* | \(* | test\ * | echo\ * | for\ * | case\ * | local\ * | export\ *) return 0 ;;
    *\ *) return 1 ;;
    *=*) return 0 ;;
  esac
  [[ $BASH_COMMAND != *[\$/]* ]]
}

# Has the script's arguments.
_bevatron_before() {
  [[ ! -o posix ]] || return 0
  # The catching function is at work. A sourced file is called "source" too, but lies elsewhere.
  [[ ${FUNCNAME[1]-} != "${_bevatron_caught:-/}" || ${BASH_SOURCE[1]-} != "${BASH_SOURCE[0]}" ]] ||
    return 0
  [[ -z ${_bevatron_caught-} ]] || unset -f "$_bevatron_caught"
  _bevatron_caught=
  [[ $BASH_COMMAND != *\>* || ! -d $BEVATRON_RUN/undo ]] || _bevatron_keep_targets "$@"
  # A substitution drops -e.
  [[ $BASH_COMMAND == _bevatron_path=* ]] || _bevatron_options=$-
  [[ $BASH_COMMAND == *_bevatron_* ]] ||
    _bevatron_inspect "${BASH_SOURCE[1]-}" "${BASH_LINENO[0]}" "$@"
}

# shellcheck source=/dev/null
if [[ -n ${BEVATRON_RUN_BASH_ENV-} ]]; then . "$BEVATRON_RUN_BASH_ENV"; fi
set -o functrace
# $_ is the last argument of each of these, and so stays what it was.
trap '{ _bevatron_is_plain "$_" || _bevatron_before "$@" "$_" || : "$_"; } 2>/dev/null' DEBUG
