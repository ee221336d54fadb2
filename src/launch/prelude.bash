# shellcheck shell=bash disable=SC2016,SC2154,SC2164,SC2317
# Every bash of a launch script reads this first. It lets the script do without Megatron's files and
# without the Python that it names, and never evaluates any of the script's own text.
#
# The session sets _bevatron_entry_points, and _bevatron_trains to 1 or 0. These functions must work
# under any of the script's options, and leave $_ and BASH_REMATCH alone. Those that the script calls
# begin by hiding themselves from `set -x`.

_bevatron_say() { builtin printf 'm\nbevatron run: %s\n\0' "$1" >>"$BEVATRON_RUN/journal"; }

# Whether $1 is the folder of Megatron's code, by its own name or by that of a variable that holds it.
_bevatron_is_checkout() {
  local _folder=${1%/} _name
  _name=${_folder##*/}
  _name=${_name,,}
  case ${_name%%[-_.][0-9]*} in
    megatron | megatron[-_]lm | megatron[-_]deepspeed | pai-megatron-patch) return 0 ;;
  esac
  for _name in MEGATRON{,_LM,_DEEPSPEED,_PATCH}_{DIR,PATH,ROOT,HOME,REPO}; do
    [[ -n $_folder && ${!_name-} == "$_folder" ]] && return 0
  done
  return 1
}

# Where a checkout lies around the script, its tests may be a search for that, and must be true.
_bevatron_is_absent_entry() {
  local _entry _folder=$PWD/
  for _entry in "${_bevatron_entry_points[@]}"; do
    [[ /$1 == */"$_entry" ]] || continue
    while [[ $_folder == */* ]]; do
      _folder=${_folder%/*}
      [[ -e $_folder/$_entry || -e $_folder/Megatron-LM/$_entry ]] && return 1
    done
    return 0
  done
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
  if _bevatron_is_absent_entry "$_path"; then
    _path=$BEVATRON_RUN/bash_env
  elif _bevatron_is_checkout "$_path"; then
    _path=$BEVATRON_RUN/bin
  elif _bevatron_names_program "$_path"; then
    _path=$BEVATRON_RUN/bin/python
  fi
}

# No function can replace [[, so the script's copy has this for such operands.
_bevatron_tested() {
  { local - && set +x; } 2>/dev/null
  local _path=$_bevatron_path
  _bevatron_substitute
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
function [ { { local - && set +x; } 2>/dev/null; _bevatron_test [ "$@" || return; }
function test { { local - && set +x; } 2>/dev/null; _bevatron_test test "$@" || return; }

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
function cd { { local - && set +x; } 2>/dev/null; _bevatron_enter cd "$@" || return; }
function pushd { { local - && set +x; } 2>/dev/null; _bevatron_enter pushd "$@" || return; }

# Runs a command with the shim in place of the first program that it names by a path. Calls that are
# no training still reach that program, since its folder then leads PATH.
_bevatron_with_shim() {
  { local - && set +x; } 2>/dev/null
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

# A function may be named like a path, and is then found before the file.
_bevatron_catch_programs() {
  local _word _wrapper='' _options=$- IFS=$' \t\n'
  set -f
  for _word in $_text; do
    case $_word in
      exec | env | nohup | timeout | nice | ionice | stdbuf | setsid | taskset)
        _wrapper=${_wrapper:-$_word}
        ;;
      */*)
        _bevatron_names_program "$_word" || continue
        _word=${_wrapper:-$_word}
        eval "function $_word { _bevatron_with_shim $_word \"\$@\"; }"
        break
        ;;
    esac
  done
  [[ $_options == *f* ]] || set +f
}

# An environment that is not there need not be activated. The function in its place lasts for one call.
_bevatron_catch_activation() {
  local _name=${_text%% *} _file=${_text#* }
  _file=${_file%% *}
  case $_text in
    'source '* | '. '*) [[ ! -e $_file && ($_file == */activate || $_file == */conda.sh) ]] ;;
    module\ * | conda\ *activate* | *mamba\ *activate*) ! builtin type "$_name" >/dev/null ;;
    *) false ;;
  esac || return 0
  [[ $_name != *[!a-z.]* && ${FUNCNAME[2]-} != "$_name" ]] || return 0
  _bevatron_say "'$_text' is left out, since this machine lacks it"
  eval "function $_name { unset -f $_name; }"
}

# Runs before each command, with the script's arguments.
_bevatron_before() {
  [[ -n ${BEVATRON_RUN-} ]] || return 0
  # Scripts activate environments, which go to the front of PATH.
  [[ ${PATH-} == "$BEVATRON_RUN/bin:"* ]] || PATH=$BEVATRON_RUN/bin:${PATH-}
  [[ ${FUNCNAME[1]-} != _bevatron_* && ${FUNCNAME[1]-} != exec && ! -o posix ]] || return 0
  unset -f exec # As a function it could not redirect the script's output.
  local _arguments=("$@") _text=$BASH_COMMAND
  [[ $_text != *\>* || ! -d $BEVATRON_RUN/undo ]] || _bevatron_keep_targets
  [[ $_text != *_bevatron_* ]] || return 0
  _bevatron_expand
  _bevatron_catch_activation
  [[ $_text != */* ]] || _bevatron_catch_programs
}

# shellcheck source=/dev/null
if [[ -n ${BEVATRON_RUN_BASH_ENV-} ]]; then . "$BEVATRON_RUN_BASH_ENV"; fi
set -o functrace
trap '{ _bevatron_before "$@" "$_" || :; } 2>/dev/null' DEBUG
