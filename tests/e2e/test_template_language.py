"""The template language, a snippet at a time, against Jinja2."""

# ruff: noqa: E501

import itertools
import random
import struct

import pytest
from harness import failure, output
from jinja_oracle import FAILED, actual, expected

VARIABLES = {
    "s": "  Héllo, wörld 😀\n",
    "odd": "a'b\"c\\d\t\x00\x1f\x7f\x85\xa0\u200b\u2028<&>\U000e0001",
    "n": [3, 1, 2],
    "d": {"b": 1, "A": [1.0, None, True], "items": {}, "pop": 2, "_x": "y"},
    "people": [
        {"name": "bo", "age": 30, "at": {"city": "Oslo"}},
        {"name": "Al", "age": 25, "at": {"city": "oslo"}},
        {"name": "cy", "age": 30, "at": {"city": "Rome"}, "pet": "cat"},
    ],
    "tree": [{"v": 1, "kids": [{"v": 2, "kids": [{"v": 3}]}]}, {"v": 4}],
    "bounds": [2**64 - 1, -(2**63), 1e300, 1e-7, -0.0],
}

# One a line. A line with no tag of its own is an expression to print.
RENDERED = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, 7 % -3, -7.5 % 2, 7.5 // -2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, +true
0x1F, 0o17, 0b101, 1_000, 1e3, 1.5E-3, 1_0.2_5, 00, [[1, 2]].0.1
1e15, 1e16, 0.0001, 0.00001, 0.1 + 0.2, -0.0, 5e-324, 1e22, 1 / 3, bounds, bounds | tojson, bounds[0] > 1
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0 == true, 'a' < 'B', [1, 2] < [1, 3], (1,) <= (1,), [1] == (1,), none != 0
0 or '' or 'x', 1 and [] and 2, not 1 == 2, not none, 1 if 0 else 2 if 0 else 3, [1 if 0]
'a' ~ 1 ~ none ~ nothing ~ [1], 'a' 'b' "c", 'ab' * 2, 2 * [1], (1,) + (2,), 'x' * -1, 1 + 2 ~ '' == 3 if 0
'é' in s, 4 not in n, 'b' in d, 1 in nothing, nothing in n, '' in '', ('b', 1) in d.items()
'\n\t\\\'\"\x41\u00e9\U0001F600\101\0\q\a'
[odd, s, "it's", 'say "x"'], d, (), (1,), {1: {}, (1, 2): none}, {'a': 1, 'a': 2}, {1: 'a', 1.0: 'b'}
s[3], s[-2], s[3:8], s[::-1], s[-3::-2], s[99:], [s[99]], s | length, s[:-99], s[2:1], s | list
n[-1], n[1:], n[::2], n[::-1], n[5:0:-1], [n[3]], [n['a']], n[true], range(10)[2:5] | list, n[none:2]
d.b, d['A'][0], d._x, d.items is mapping, d['items'] is mapping, d.pop is defined, d['pop'], [d.zz, d[[]]]
d.get('b'), d.get('z'), d.get('z', 5), d.keys(), d.values(), d.items(), d.copy() == d, d.keys() | length
n.index(1), n.count(3), n.append is defined, [none.x], s.title is defined, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
nothing | length, nothing | list, nothing | default('x'), '' | d('x', true), none | d('x'), nothing == other
s.strip(), s.lstrip(), s.rstrip('\n😀 '), odd.strip('a\U000e0001'), '\x1c\u3000a\x85'.strip(), s | trim
s.split(), s.split(' '), s.split(none, 1), s.rsplit(none, 1), 'aaa'.rsplit('aa'), 'a,b,c'.split(',', maxsplit=1)
''.split(), ''.split(','), 'a,b,c'.rsplit(',', 1), odd.splitlines(), 'a\r\nb\n\nc\n'.splitlines(true)
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
s.startswith(('x', '  H')), s.endswith('\n'), s.startswith('é', 3), 'abc'.removeprefix('a').removesuffix('x')
s.find('w'), s.rfind('l'), s.find('l', 6), s.find('z'), s.index('😀'), s.count('l'), 'é'.count(''), s.find('l', -9, -1)
s.replace('l', 'LL'), s.replace('l', '', 2), 'éa'.replace('', '-'), ''.replace('', 'x'), 121 | replace(1, 3, 1)
'-'.join('abc'), ', '.join(d), n | join, n | join('+'), people | join('/', attribute='at.city')
s.upper(), 'ΟΔΟΣ Σ İ'.lower(), 'straße ﬁ ǆ'.upper(), "ßa o'neil x-ray ǆ".title(), 'hELLO wORLD'.capitalize()
"o'neil x-ray (a)" | title, 'aB'.swapcase(), 'aB' | capitalize, none | upper, 'É' | lower
'a'.center(4, '*'), 'ab'.center(5), 'é'.ljust(3, 'ö'), 'a'.rjust(3), '-5'.zfill(4), 'a' | center(6)
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'a1'.islower(), '1'.isupper()
'Ab Cd'.istitle(), ''.isascii(), odd.isprintable(), '½'.isnumeric(), 'a' is lower, 'Ab' is upper
'%s %r %5s|%-5s|%.2s %%' % ('a', 'b', 'é', 'd', 'éfg'), '%s' % n, '%s' % d, '%(b)03d' % d, '%c%c' % (233, 'x')
'%d %+d %05d %#x %X %o %.3d %*d' % (2.9, 2, -3, 255, 255, 8, 5, -4, 1), '%f %.2e %g %8.3f' % (1, 1234.5, 1e-5, -2.5)
'%s-%s' | format(1, 2), '%(a)s' | format(a=1), 'x' % [], '%s' % nothing
'{} {} {{}}'.format(1, 'a'), '{1}{0}{k!r}'.format('a', 'b', k='c'), '{0[A][1]} {0.b}'.format(d), '{b}'.format_map(d)
'{:>5}|{:é^6}|{:<4}|{:05d}|{:+.2f}|{:,}|{:#b}|{:.1%}|{:.2}'.format('a', 'b', 1, -7, 2.345, 1234567, 5, 0.256, 'abc')
'{:{}}|{:8}|{:.3}|{:.3}|{:.3}|{:_.2f}|{:c}|{:5}'.format('a', 3, 1.5, 1.0, 100.0, 1234.5, 12345.678, 65, true)
d | tojson, odd | tojson, (odd ~ s) | tojson(ensure_ascii=true), (1, 2) | tojson, {1: 2, none: 3, 1.5: 4} | tojson
d | tojson(indent=2), d | tojson(indent='\t', sort_keys=true), d | tojson(separators=(',', ':')), n | tojson(indent=0)
['inf', '-inf', 'nan'] | map('float') | list | tojson, ['inf', 'nan'] | map('float') | list
'<' | safe + '<', '"' + '<' | safe, '<' | safe ~ '<', odd | e, '<' | e | e, '<' | safe | forceescape
('a' | safe | string | trim | upper)[:1] + '<', ('%s' | safe) % '<', ('{}' | safe).format('<'), 'a' | safe is escaped
(',' | safe).join(['<', 1]), ('a' | safe).replace('a', '<'), 'a' | safe | replace('a', '<'), ('a b' | safe).split()
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\r\nb' | indent('> ', first=true), '' | indent
'one two three four' | truncate(9), 'one two three four' | truncate(9, true, '…', 0), 'short' | truncate(3), s | wordcount
' 12 ' | int, '1.9' | int, 'x' | int(7), -2.7 | int, 'ff' | int(base=16), '0b11' | int(0, 2), '1_0' | int, none | int
'1e3' | float, '0x1' | float, 2 | float, [] | float(1), -3 | abs, -0.5 | abs, true | int, '' | int
2.5 | round, 2.675 | round(2), 7 | round, 25 | round(-1), 2.1 | round(0, 'ceil'), 2.19 | round(1, 'floor')
n | first, n | last, s | last, [[] | first], d | first, d | last, n | reverse | list, 'aé' | reverse, d | count
n | sum, people | sum('age', 1), [[1], [2]] | sum(start=[]), n | min, ['b', 'A', 'a'] | max, [[] | max]
people | min(attribute='age'), ['b', 'A', 'a'] | sort, ['b', 'A', 'a'] | sort(true), ['b', 'A', 'a'] | sort(false, true)
people | sort(attribute='age,name', reverse=true) | map(attribute='name') | list, ['a', 'A', 1, 1.0] | unique | list
d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value'), d | dictsort(true, reverse=true), d | items | list
people | groupby('at.city') | map(attribute='grouper') | list, (people | groupby('pet', 'z'))[1].list, nothing | items | list
range(5) | batch(2, 0) | list, range(5) | slice(3) | list, range(5) | slice(3, 9) | list, range(9, 0, -4) | list
people | map(attribute='pet', default='-') | join, n | map('string') | map('center', 3) | list, none | map('x') | list
n | select('odd') | list, n | reject('in', [1]) | list, [0, 1] | select | list, n | select('>', 1) | list
people | selectattr('age', 'equalto', 30) | rejectattr('pet') | list, people | selectattr('pet', 'defined') | first
1 if [] | select else 2, d | attr('b') is defined, dict(d, b=2), dict([(1, 2)]), dict(**{'a': 1}), range(*[1, 3]) | list
9 is divisibleby 3, 9 is not even, none is sameas none, 0 is sameas false, d is sameas d, 1 is in n, 1 is ne(2)
'trim' is filter, 'zz' is test, strftime_now('%d %b %Y, %A %-m %H:%M:%S.%f %z%% é'), namespace(a=1)
{% set g = n | select %}{{ g | first }}{{ g | list }}{{ g | list }}
{% set c = cycler('a', 'b') %}{% set j = joiner('|') %}{% for i in n %}{{ j() }}{{ c.next() }}{{ c.current }}{% endfor %}
{% set a, (b, c) = 1, 'xy' %}{% set t = 1, %}{{ a, b, c, t }}{% print a %}
{% set x = 1 %}{% for i in n %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}
{% if 0 %}{% elif n %}{% set x = 2 %}{% elif 1 %}no{% else %}no{% endif %}{{ x }}{% if 0: %}{% else: %}e{% endif %}
{% set ns = namespace({'a': 0}, b='') %}{% for i in n %}{% set ns.a, ns.b = ns.a + i, ns.b ~ i %}{% endfor %}{{ ns }}
{% set a = s ~ 'x' %}{% set b = a ~ 'y' %}{% set c = a ~ 'z' %}{{ a, b, c }}
{% set a = n + [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c }}
{% for i in n %}[{{ s }}]{% endfor %}{% set s = 1 %}{% for i in 'a' %}{{ d.b }}{% endfor %}{% set d = d %}
{% for i in n %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}{% endfor %}
{% for i in n if i > 1 %}{{ loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}
{% for p in people %}{{ loop.changed(p.at.city | lower) }}{% for k, v in p.at.items() %}{{ loop.index }}{% endfor %}{% endfor %}
{% set ns = namespace(on=true) %}{% for i in n if ns.on %}{{ i }}{% set ns.on = i != 1 %}{% endfor %}
{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 5 %}{% break %}{% endif %}{{ i }}{% endfor %}
{% for i in [] %}a{% else %}b{% endfor %}{% for i in n %}{% break %}{% else %}c{% endfor %}{% for i in 1, 2 %}{{ i }}{% endfor %}
{% for t in tree recursive %}({{ t.v }}:{{ loop.depth }}{{ loop(t.kids) }}){% else %}-{% endfor %}
{% macro m(a, b=a ~ 'x', c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(c=2, a=3) }}{{ m() | upper }}
{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(1, 2, k=3) }}{{ m(*n, **{'z': 1}) }}
{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(40) }}
{% macro m() %}{{ x }}{{ i }}{% set x = 5 %}{% endmacro %}{% set x = 1 %}{% for i in n %}{{ m() }}{% endfor %}{{ x }}
{% macro m() %}<{{ caller(1) if caller }}>{% endmacro %}{% for i in n %}{% call(a) m() %}{{ a + i }}{% endcall %}{% endfor %}{{ m() }}
{% set x | trim | upper %} a{% set y = 1 %}{{ y }} {% endset %}[{{ x }}{{ y }}]{% filter replace('a', 'b') | title %}aa{% endfilter %}
{% with a = 1, s = s | trim %}{{ a, s }}{% endwith %}{{ a }}{% generation %}{% set g = 1 %}{{ g }}{% endgeneration %}{{ g }}
{{ {'a': {'b': 1}} }}{{ '}}' }}{# {{ #}{ {% raw %}{{ x }}{% if %}{% endraw %}{% set é = 1 %}{{ é }}
{% if false %}{{ 1 | nosuch }}{% endif %}ok
""".strip().splitlines()

REFUSED = r"""
nothing.x
nothing + 1
nothing < 1
nothing()
nothing | int
nothing | tojson
nothing[1:]
d.A[1][1:]
'a' + 1
'a' + none
[1] + (1,)
'a' < 1
-'a'
1 / 0
1 % 0
1 in 'a'
1 in none
[] in d
none | length
n | select | length
n | select | last
n[::0]
n.append(1)
d.update(a=1)
d.items() | tojson
s.split('')
s.index('z')
s.strip(1)
s.startswith(['a'])
','.join(n)
'%d' % 'a'
'%s %s' % 1
'%s' % (1, 2)
'{} {}'.format(1)
'{:d}'.format('a')
'{'.format()
[1, 'a'] | sort
n | items | list
1 | nosuch
1 is nosuch
n | join(zz=1)
s | replace('a')
range(100001)
range(1, 2, 0)
namespace(_a=1)
raise_exception('no')
1 +
(1
'a
01
'\x4'
f(a=1, 2)
1 ? 2
{% if 1 %}
{% endif %}
{% for i in n %}{% endif %}
{% break %}
{% for i in n %}{% macro m() %}{% break %}{% endmacro %}{% endfor %}
{% for i in none %}{% endfor %}
{% for i in n %}{{ loop(n) }}{% endfor %}
{% set a, b = n %}
{% set d.b = 1 %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(b=2) }}
{% macro m(a=1, b) %}{% endmacro %}
{% macro m() %}{% endmacro %}{% call m() %}{% endcall %}
{% do n %}
{% include 'x' %}
{# open
{% raw %}open
""".strip().splitlines()


@pytest.fixture
def both(tmp_path):
    """both(source): what Sluice renders, and what Jinja2 does."""

    def render(source, variables=VARIABLES):
        if not source.startswith(("{%", "{{", "{#")):
            source = "{{ " + source + " }}"
        path = tmp_path / "snippet.jinja"
        path.write_bytes(source.encode())
        return actual(path, variables), expected(source, variables)

    return render


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", RENDERED)
def test_renders_as_jinja2_does(both, source):
    ours, theirs = both(source)
    assert ours == theirs != FAILED


@pytest.mark.parametrize("source", REFUSED)
def test_fails_where_jinja2_does(both, source):
    assert both(source) == (FAILED, FAILED)


def test_every_test_on_every_kind_of_value(both):
    values = "[nothing, none, true, false, 0, 1.5, '', [], (), {}, range(1), d.keys(), n | select, namespace(), range]"
    names = "defined undefined none boolean true false integer float number string mapping sequence iterable callable"
    tests = ", ".join(f"v is {name}" for name in names.split())
    ours, theirs = both("{% for v in " + values + " %}{{ " + tests + ", not v }}\n{% endfor %}")
    assert ours == theirs != FAILED


def test_white_space_around_every_kind_of_tag(both):
    gaps = ["", " \t", "\n", "\r\n  ", "x ", " \n\n\u00a0"]
    tags = ["{%< set a = 1 >%}", "{#< c >#}", "{{< 1 -}}", "{{< 1 }}", "{%< raw %}\n r\n {%< endraw >%}"]
    tags += ["{% raw -%}\n r {% endraw %}"]
    signs = ["", "-", "+"]
    source = "{# #}" + "".join(
        before + tag.replace("<", left).replace(">", right) + after
        for before, tag, left, right, after in itertools.product(gaps, tags, signs, signs, gaps)
    )
    ours, theirs = both(source + "end\n\n")
    assert ours == theirs != FAILED


def test_random_floats_print_as_in_python(both):
    bits = random.Random(1).randbytes(8 * 2000)
    floats = [*struct.unpack("2000d", bits), *(i / 7 * 10.0 ** (i % 25 - 8) for i in range(2000))]
    ours, theirs = both("f, f | tojson", {"f": floats})
    assert ours == theirs != FAILED


def test_json_input_survives_zeros_and_half_surrogates(tmp_path):
    path = tmp_path / "t.jinja"
    path.write_text("{{ s }}|{{ s | length }}")
    stdin = r'{"s": "a\u0000b\ud83dc\ude00\ud83d\ud83d\ude00\ud83d\n\ud83d"}'
    assert output("template", path, stdin=stdin) == "a\0b\ufffdc\ufffd\ufffd😀\ufffd\n\ufffd|11"
    assert output("template", path, stdin=r'{"s": "\ud836\udc00\\u00e9"}') == "\U0001d800\\u00e9|7"
    assert r"\u0000 in a key, at byte 18" in failure(
        "template", path, stdin=r'{"t": "\u0000", "s\u0000x" : 1}'
    )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ x | wordwrap }}", "the filter 'wordwrap' is not supported"),
        ("{% extends 'x' %}", "the tag 'extends' is not supported"),
        ("{{ 'a'.encode() }}", "'encode' is not supported"),
        ("{{ 2 ** 64 }}", "beyond 64 bits"),
        ("{{ {}.content.strip() }}", "'content' is undefined"),
        ("{{ raise_exception('Roles must\\nalternate') }}", "Roles must alternate"),
    ],
)
def test_a_failure_names_its_cause_and_line(tmp_path, source, words):
    path = tmp_path / "t.jinja"
    path.write_text("{# one\ntwo #}{{ 'a\nb' -}}\n" + source + "\n\n{{ 1 }}")
    line = failure("template", path, stdin="{}")
    assert "template line 4" in line and words in line
