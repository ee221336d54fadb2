"""The language, piece by piece, against the Jinja of transformers."""

import pytest
from chat_support import run_batches, save_tokenizer

DATA = {
    "s": " Héllo, ß wörld's <b>\u2003",
    "n": [3, 1.0, -2, 1e16, 1e-5, 0.1, True, None],
    "d": {"b": 1, "A": {"items": [], "x": {}}, "items": "own", "é\n\x7f\x01😀": 'q"\\'},
    "rows": [{"k": "b", "v": 2}, {"k": "B", "v": 1}, {"k": "a"}],
}

EXPRESSIONS = r"""
s; n; d; rows; (1,); (); (1, 'a"', "b'", 'c\'"'); none; missing; [missing]; 1_000; 2e3; 'a' 'b'
'\t\x41\u00e9\101\q\\'; -2 ** 2; 2 ** -1; 7 // -2; -7 % 3; 7.5 // 2; -7.5 % 2; 1 / 2; 4 / 2
true + 1
1 + 2 * 3 ~ 4; 1 ~ 2 * 3; -1 | abs; 'a' * 3; 2 * [1]; [1] + [2]; 1 < 2 < 2; 'a' < 'B'
[1, 2] < [1, 3]
1 == 1.0 == true; [1] == (1,); {'a': 1, 'b': 2} == {'b': 2, 'a': 1}; missing == other
none == missing
0 or '' or 'x'; 1 and [] and 2; not 1 in n; 'é' in s; 'b' in d; 1 not in missing; 1 if 0
1 if 0 else 2 if 0 else 3
s[1]; s[-2]; s[99]; s[2:5]; s[::-1]; s[-3:]; s[5:2]; s[9:1:-3]; n[1:]; n[::-2]; n[:-99]; n.0
rows.0.k; n[true]
d['items']; d.items() | list; d.A['items']; d.A.x['items'] is defined; d.nope; none.a
s.title is defined; d.update is defined
d.get('b'); d.get('z'); d.get('z', 4); d.keys() | list; d.values() | list; d.A.copy(); dict(a=1)
dict([('a', 1)], b=2); dict(d.A, **{'z': 1})
dict.fromkeys(['a', 'b']); n.index(-2); n.count(1); {1: 2, 1.0: 3}; {(1, 2): 3}[(1, 2)]
range(3) | list; range(5, 0, -2) | list; range(*[1, 3])[1]
s.strip(); s.lstrip(); s.rstrip('\u2003>b<'); s.split(); s.split(None, 1); s.rsplit(None, 1)
s.split('l'); s.split('l', 1); s.rsplit('l', maxsplit=1)
''.split(); ''.split(','); 'aaa'.rsplit('aa'); 'a\r\nb\n\nc\x0bd'.splitlines()
'a\nb'.splitlines(true); s.partition('l'); s.rpartition('l'); s.rpartition('?')
s.startswith((' H', 'x')); s.startswith('é', 2); s.endswith('x'); s.removeprefix(' H')
s.removesuffix('x'); s.find('l'); s.rfind('l'); s.find('l', 5); s.find('?')
s.index('ö'); s.count('l'); s.replace('l', 'L', 2); 'ab'.replace('', '-'); s.upper(); s.lower()
s.title(); s.capitalize(); '-'.join(['a', 'b']); '-'.join(d.A)
'12'.isdigit(); ''.isdigit(); 'é'.isalpha(); 'a1'.isalnum(); ' \n'.isspace(); 'a1'.islower()
'1'.isupper(); '{} {1}'.replace('1', '').format(1, 'a'); '{0}{{{a}}}'.format(n, a=2)
'%s|%r|%d|%.2f|%03d|%%' % ('a', 'b', 2.7, 1, 5); '%s' % n; '%s-%s' | format(1, 2); s | trim
5 | trim; s | trim(' H'); s | title; s | capitalize; s | upper; none | string
s | length; missing | length; d | count; s | list; d | list; d | items | list
missing | items | list; s | first; n | last; [] | first; s | reverse; n | reverse | list
n | join; rows | join('+', attribute='k'); rows | map(attribute='v') | list
rows | map(attribute='v', default=0) | sum; ['a'] | map('replace', 'a', 'b') | list
none | map('upper') | list
n | select | list; n | reject('none') | list; [1, 2, 3] | select('odd') | list
rows | selectattr('v') | list; rows | rejectattr('k', 'equalto', 'a') | list
rows | selectattr('k', 'in', 'ab') | first
1 if [] | select else 0; rows | sort(attribute='k'); rows | sort(attribute='k', reverse=true)
rows | sort(case_sensitive=true, attribute='k'); d | dictsort
{'a': 2, 'b': 1} | dictsort(by='value')
['a', 'A', 'b'] | unique | list; rows | max(attribute='k'); [2, 1] | min; [] | max
rows[:2] | sum(attribute='v', start=1); '3.7' | int; 'x' | int(4); ' -4 ' | int; none | int
'1e3' | float; 'x' | float
2.5 | round; 2.675 | round(2); 3 | round; 2.11 | round(1, 'ceil'); missing | default
'' | d('x', true); none | default('x'); 'a\n\nb\n' | indent; 'a\n\nb' | indent('>', true, true)
s | replace('l', 1)
d | tojson; n | tojson; d | tojson(indent=2); d | tojson(indent='\t', sort_keys=true)
d | tojson(ensure_ascii=true); d | tojson(true); d | tojson(separators=(',', ':'))
{1: none, none: (1,)} | tojson; n | tojson(indent=0)
s | e; s + ('<' | safe); ('<' | safe) ~ s; (d | tojson | safe) + '"'; [s | safe]
(s | safe | trim) + '&'
missing is iterable; missing is sequence; d is sequence; d.keys() is sequence; 1 is iterable
true is number; true is integer; 1.0 is float; 1 is true; none is none; d is mapping
s is not string
4 is divisibleby 2; 3 is divisibleby(2); 4 is even; 1 is in n; 1 is ge 1; 0 is sameas false
false is sameas false; 'a' is lower; range is callable; strftime_now is defined
strftime_now('%Y %b %%z%z') | length
missing.a; missing[0]; missing + 1; 'a' + 1; 'a' + none; 1 / 0; 1 < 'a'; 1 in 'a'; 'a' in none
none | length; none | list; d[1:]; n | select | length; d.keys() | tojson; missing | tojson
missing()
d.update({}); n.append(1); ''.__class__.__mro__; raise_exception('no'); '-'.join([1]); s.split('')
s.index('?'); range(1000000); 1 | items | list; '%s %s' % 1; missing | int; 1 | nofilter; {[]: 1}
"""

STATEMENTS = [
    "a\n  {% if 1 %}\n  b\n  {% endif %}\n\nc {% if 1 %} d{% endif %}\n",
    "a \n {%- if 1 -%} \n b\n {%+ if 1 +%}\n{% endif %}{% endif %} {{- 1 -}}"
    " \u2003 {{ 2 }}\n{{ 3 }}",
    "a\n\t{# {{ c }} #}\nb {#- c -#} d\r\ne\r{{ 'f\r\ng' }}\n{{ 1 }} {% if 1 %}x{% endif %}",
    "{% if 1 %}\n  {% if 1 %}\n  {{ {'a': {'b': 1}} }}{ {{ '}}' }}{% endif %}  {% endif %}",
    " {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = 5 %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% if 1 %}{% set a, b = 1, 2 %}{% endif %}{{ b }}{% with a = 3, c = a %}{{"
    " a }}{{ c }}{% endwith %}{{ a }}",
    "{% set ns = namespace(t=0) %}{% for i in range(9) if ns.t < 5 %}{% set"
    " ns.t = ns.t + i %}{% endfor %}{{ ns.t }}",
    "{% for i in 'abc' if i != 'b' %}{{ [loop.index, loop.revindex,"
    " loop.revindex0, loop.first, loop.last,"
    " loop.length, loop.previtem, loop.nextitem, loop.cycle(7, 8), loop.depth,"
    " loop['index0']] }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{% for d in [a] %}{{ loop.index }}{%"
    " endfor %}{{ c }}{% endfor %}",
    "{% for i in [] %}a{% else %}b{% endfor %}{% for i in missing %}c{% endfor %}",
    "{% for i in [1] %}{% break %}{% else %}a{% endfor %}{% for i in [1] %}{%"
    " continue %}{% else %}b{% endfor %}",
    "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{%"
    " break %}{% endif %}{{ i }}{% endfor %}",
    "{% macro f(a, b=a, c=2) %}{{ a }}{{ b }}{{ c }}{{ x }}{{ i }}{% set x = 0"
    " %}{% endmacro %}{% set x = 9 %}"
    "{% for i in [1] %}{{ f(1) }}|{{ f(c=3) }}|{{ f(4, 5) | length }}{% endfor %}{{ x }}",
    "{% macro f(n) %}{{ n }}{{ g(n - 1) if n }}{% endmacro %}{% macro g(n) %}{{"
    " f(n) }}{% endmacro %}{{ f(9) }}",
    "{% macro f(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, 2, k=3) }}",
    "{% set t | upper | trim %} a{% set y = 1 %}{{ 1 }} {% endset %}[{{ t }}]{{"
    " y }}{% filter upper %}b{% endfilter %}",
    "{% set ns = namespace() %}{% set ns.t %}a{% endset %}{{ ns.t }}{{ ns['t'] }}{{ ns.u }}",
    "{% set g = n | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "a{% generation %}{% set y = 1 %}{{ messages[-1].content }}{% endgeneration %}{{ y }}"
    "{% if 0 %}{{ 1 | nofilter }}{% endif %}",
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    "{% set a, b = [1] %}",
    "{% set d.a = 1 %}",
    "{% set ns = namespace() %}{% set ns._a = 1 %}",
    "{% for i in 3 %}{% endfor %}",
    "{% if 1 %}",
    "{% endif %}",
    "{{ 1 + }}",
    "{{ 'a }}",
    "{% break %}",
    "{% do n.append(1) %}",
]

CASES = [f"{{{{ {e} }}}}" for line in EXPRESSIONS.strip().splitlines() for e in line.split("; ")]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return folder, save_tokenizer(folder)


@pytest.mark.parametrize("case", CASES + STATEMENTS)
def test_the_same_text_or_both_raise(executable, tokenizer, tmp_path, case):
    folder, theirs = tokenizer
    # The case runs only for the record, which has its data, and not for the trial conversations.
    source = f"{{% if d %}}\n{case}{{% endif %}}|{{{{ messages[-1].content }}}}"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    try:
        expected = theirs.apply_chat_template(
            messages, chat_template=source, tokenize=False, **DATA
        )
    except Exception:
        expected = None
    (tmp_path / "case.jinja").write_bytes(source.encode())
    flags = ["--tokenizer-model", folder, "--sft-template", tmp_path / "case.jinja"]
    record = {"messages": messages, "chat_template_kwargs": DATA}
    rows, errors = run_batches(executable, [record], *flags)
    assert (rows and theirs.decode(rows[0][0])) == expected, errors
