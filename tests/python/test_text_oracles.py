"""The tokenizer against `tokenizers`, and the template interpreter against `jinja2`."""

import json
import os
import subprocess
from pathlib import Path
from random import Random

import jinja2.ext
import jinja2.sandbox
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers, processors

ROOT = Path(__file__).resolve().parents[2]
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def ask(questions, *command):
    program = Path(os.environ.get("BELLOWS_BIN", ROOT / "build/cpu/bin")) / "text_driver"
    done = subprocess.run(
        [program, *command], input=json.dumps(questions), capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout)
    assert len(answers) == len(questions)
    return answers


@pytest.fixture(scope="module")
def smollm_folder():
    hub = pytest.importorskip("huggingface_hub")
    try:
        files = [
            hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
            for name in ("tokenizer.json", "tokenizer_config.json")
        ]
    except (OSError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be had: {error}")
    return Path(files[0]).parent


PHRASES = """
The quick I'm we'LL don't it’s 'ſ naïve Straße İstanbul ǅ ﬁ \u212b 3.14159 1234567 ½ ٤٢ Ⅷ １２ x_y
你好，世界 日本語のテキスト 한국어 Привет مَرْحَبًا שָׁלוֹם தமிழ் हिन्दी สวัสดี 👩‍👩‍👧 🇭🇰 ☀️
def f(x): return {'a':[1,2]} a/b?c=d ... !!! <|endoftext|> <|im_end|> <|call|> <|ca
e\u0301 a\u0301\u0316 \u1112\u1161\u11ab \0 \x04 \x7f \ufffd \ufeff
"""
WORDS = [*PHRASES.split(), "\x1c"]
SPACES = [
    "",
    "",
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    " \r\n ",
    "\t",
    "\x85",
    "\xa0",
    "\u180e",
    "\u2028",
    "\u3000",
]
# Latin to Cyrillic, Devanagari, Thai, Hangul letters, punctuation, kana, ideographs, Hangul syllables, emoji
BLOCKS = [(0x20, 0x52F), (0x900, 0x97F), (0xE01, 0xE5B), (0x1100, 0x11FF), (0x2000, 0x206F), (0x3041, 0x30FF),
          (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0x1F600, 0x1F64F)]  # fmt: skip


def texts(extra_words=()):
    random = Random(1)

    def word():
        if random.random() < 0.7:
            return random.choice([*WORDS, *extra_words])
        block = random.choice(BLOCKS)
        return "".join(chr(random.randint(*block)) for _ in range(random.randint(1, 8)))

    return [
        "".join(word() + random.choice(SPACES) for _ in range(random.randint(0, 30))) for _ in range(1000)
    ]


def assert_same_tokens(folder, oracle, samples):
    for text, answer in zip(samples, ask(samples, "encode", folder), strict=True):
        ids = oracle.encode(text).ids
        assert answer["ids"] == ids, text
        assert answer["decoded"] == oracle.decode(ids, skip_special_tokens=False)


def load(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def split_by(pattern):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])


def test_smollm_tokenizer(smollm_folder):
    assert_same_tokens(smollm_folder, load(smollm_folder), texts())


def test_pocket_tokenizer(pocket):
    oracle = load(pocket)
    oracle.pre_tokenizer = split_by(QWEN2_PATTERN)
    assert_same_tokens(pocket, oracle, texts())


def test_the_class_qwen2tokenizer_overrides_the_files_pattern(pocket, tmp_path):
    # The two patterns differ only where a merge joins a letter and a combining mark, so add one.
    description = json.loads((pocket / "tokenizer.json").read_text())
    description["added_tokens"] = []
    description["model"]["vocab"]["xÌ"] = len(description["model"]["vocab"])
    description["model"]["merges"].insert(0, ["x", "Ì"])
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    marked = "x\u0301"
    own, overridden = load(tmp_path), load(tmp_path)
    overridden.pre_tokenizer = split_by(QWEN2_PATTERN)
    assert own.encode(marked).ids != overridden.encode(marked).ids

    assert_same_tokens(tmp_path, own, texts([marked]))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert_same_tokens(tmp_path, overridden, texts([marked]))


def test_llama3_options_and_added_token_flags(pocket, tmp_path):
    oracle = load(pocket)
    oracle.model.ignore_merges = True
    oracle.pre_tokenizer = split_by(QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
    start = processors.TemplateProcessing(
        single="<|reserved_3|> $A", special_tokens=[("<|reserved_3|>", 983)]
    )
    oracle.post_processor = processors.Sequence([processors.ByteLevel(), start])
    flags = {"[L]": {"lstrip": True}, "[R]": {"rstrip": True}, "wrd": {"single_word": True}, "[L]+": {}}
    oracle.add_tokens([AddedToken(text, normalized=False, **options) for text, options in flags.items()])
    oracle.add_tokens([AddedToken("[\u1e31]", normalized=True)])
    oracle.save(str(tmp_path / "tokenizer.json"))
    assert_same_tokens(tmp_path, oracle, texts([*flags, "[k\u0301]"] * 4))


def render_with_jinja2(template, variables):
    """With the settings of transformers."""

    def raise_exception(message):
        raise jinja2.TemplateError(message)

    def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
        return json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    try:
        return environment.from_string(template).render(variables)
    except (jinja2.TemplateError, TypeError, ValueError, ZeroDivisionError):
        return None


def assert_same_renderings(questions):
    """Returns how many of them rendered; the others must fail on both sides."""
    answers = ask(
        [{"template": template, "variables": variables} for template, variables in questions], "render"
    )
    for (template, variables), answer in zip(questions, answers, strict=True):
        assert answer.get("text") == render_with_jinja2(template, variables), (template, variables, answer)
    return sum("text" in answer for answer in answers)


def chats():
    random, samples = Random(2), texts()
    schema = {"type": "object", "properties": {"n": {"type": "number", "default": 5.0, "maximum": 10**25}}}
    tool = {"type": "function", "function": {"name": "f", "description": "<é> & 'q'", "parameters": schema}}

    def message(role):
        result = {"role": role, "content": random.choice(samples)}
        if role == "assistant" and random.random() < 0.5:
            result["reasoning_content"] = random.choice(samples)
        if role == "assistant" and random.random() < 0.5:
            arguments = {"s": random.choice(samples), "n": [random.random(), None]}
            call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
            result["tool_calls"] = [call] * random.randint(1, 2)
        return result

    options = {
        "enable_thinking": [True, False],
        "preserve_thinking": [True, False],
        "reasoning_effort": ["low", "?"],
    }
    for _ in range(40):
        roles = ["system"] * random.randint(0, 1) + ["user"]
        roles += random.choices(["user", "assistant", "tool"], k=random.randint(0, 5))
        yield {
            "messages": [message(role) for role in roles],
            "tools": random.choice([None, [tool, tool]]),
            "add_generation_prompt": random.random() < 0.8,
            **{name: random.choice(values) for name, values in options.items() if random.random() < 0.4},
        }


def test_pocket_template(pocket):
    template = (pocket / "chat_template.jinja").read_text()
    assert assert_same_renderings([(template, chat) for chat in chats()]) > 30


def test_smollm_template(smollm_folder):
    template = json.loads((smollm_folder / "tokenizer_config.json").read_text())["chat_template"]
    assert assert_same_renderings([(template, chat) for chat in chats()]) == 40


VARIABLES = {
    "s": "\u3000 Héllo, wörld \x1c\n",
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [None, True, "é\n🦊"], "c": {}},
    "people": [{"name": "bo", "age": 30}, {"name": "Al", "age": 4}, {"name": "cy"}],
    "floats": [0.1, 100.0, 1e-7, 0.0001, 1e15, 1e16, 1.5e300, -0.0, 5e-324],
    "big": -(10**30),
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2
2 ** 3 ** 2, 2 ** -1, -2 ** 2, 7.5 // 2, -7.5 % 2, true + 1
1_000, 1.5e3, 'a' "b", '\x41\u00e9\101\t\'', none, True, (1,), (), {'a': {'b': 1}}, [1, 2,]
1 < 2 <= 2, 3 > 2 > 2, 1 == 1.0, 'a' < 'b', [1, 2] < [1, 3]
[1] == (1,), d == d, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
'll' in s, 4 not in xs, 'b' in d, 1 in missing, not 1 in xs, '' in s
0 or 'x', '' and 1, not [], 1 if xs else 2, 1 if false else 2 if false else 3, (1 if false) is defined
'a' ~ 1 ~ none ~ missing ~ 2.0, 'ab' * 2, 2 * [0], xs + [4], 'a' ~ 1 * 2, -xs[0] | abs
xs[-1], xs.0, xs[9] is defined, d.A[2][2], d['b'], d.z is defined, none.x is defined, s[3]
xs[::-1], xs[1:], xs[:-1], xs[-9:9], xs[2:0:-1], xs[::2], xs[5:], s[2:7], s[7:1:-2], ''[::-1]
floats, big, d, ["it's", 'say "x"', '\\']
floats | tojson, big | tojson, d | tojson, '<&\'\x01\x7f' | tojson, {1: 2, none: 3} | tojson
d | tojson(indent=2), d | tojson(sort_keys=true, separators=(',', ':')), d | tojson(ensure_ascii=true)
s | trim, s | length, s | upper | trim, s | lower | trim
'aB cD' | capitalize, 'aB cD' | title, 'xax' | trim('x')
'a\n\nb\n' | indent(2), 'a\n\nb' | indent('>', true, true)
'aXbX' | replace('X', '-', 1), 5 | string, missing | trim
('<a & "b">' | e) ~ '', ('x' | safe) ~ ''
missing | default('x'), '' | default('x'), '' | d('x', true)
none | default('x'), missing | length, missing | list
xs | first, xs | last, xs | min, xs | max, xs | sum, xs | sort
xs | sort(reverse=true), xs | reverse | list, [] | first is defined
d | list, d | items | list, d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value')
'ab' | list, ['a', 'A', 'b'] | unique | list
xs | join(', '), people | join('/', attribute='name')
people | sort(attribute='name') | map(attribute='name') | list
people | map(attribute='age', default=0) | list
xs | map('string') | list, ['a b'] | map('replace', ' ', '') | list
xs | select('odd') | list, xs | reject('equalto', 1) | list
[0, 1] | select | list, xs | select('in', [1, 2]) | list
people | selectattr('age') | list, people | rejectattr('age', 'defined') | list
people | selectattr('name', '==', 'Al') | list
'12' | int, '1.9' | int, 'x' | int(7), 2.7 | int, '1.5' | float
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil')
s is string, xs is iterable, d is mapping, d is sequence
1 is iterable, missing is iterable, none is none, 1 is true
1 is number, true is integer, true is boolean, 1.0 is float
big is integer, 6 is divisibleby 3, 2 is even, 1 is not sameas true
s.strip(), s.rstrip()[2:], 'éaé'.lstrip('é'), s.split()
' a b c '.split(none, 1), 'a,,b'.split(','), 'a.b.c'.rsplit('.', 1)
'ab'.startswith(('x', 'a')), 'ab'.endswith('a'), 'éab'.find('b'), 'aaa'.count('aa'), 'a\r\nb\n'.splitlines()
'-'.join(['a', 'b']), '{}={}'.format('a', 1), 'a-b'.title(), 'É'.lower(), 'abab'.replace('b', '')
d.get('b'), d.get('z'), d.get('z', 2), d.keys() | list, d.values() | list, d.items() | list, dict(a=1)
range(3) | list, range(5, 0, -2) | list, range(2, 2) | list, namespace(a=1).a
"""

TEMPLATES = [
    "  {% if true %}\n a\n\t{% endif %}\n  {# c #}\nb {% if true %} c{% endif %} \n\n",
    "a \n {%- if true -%} \n b {{- 1 -}} \n {#- c -#} d{% endif %}\r\ne\n  {{ 1 }}\n",
    "  {%+ if true +%}\na{% endif %} {% if true %}{ b }{% endif %}",
    "{% for x in xs %}{{ [loop.index, loop.index0, loop.revindex, loop.first, loop.last, loop.length] }}"
    "{{ loop.previtem }}/{{ loop.nextitem }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ x }}{{ loop.length }}{% endfor %}",
    "{% for x in missing %}{% else %}none{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}"
    "{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for k, v in d.items() %}{% for c in k ~ 'é' %}{{ loop.index }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% set a = 1 %}{% for x in xs %}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% set n = namespace(a=0) %}{% for x in xs %}{% set n.a = n.a + x %}{% endfor %}{{ n.a }}",
    "{% if true %}{% set a, b = 1, 2 %}{% endif %}{% set c %}{{ b }}{{ a }}{% endset %}{{ c * 2 }}",
    "{% macro m(a, b=a + 1) %}{{ a }}{{ b }}{{ x }}{% if a %}{{ m(a - 1, b=9) }}{% endif %}{% endmacro %}"
    "{% for x in [2] %}{{ m(x) }}{% endfor %}",
]

FAULTS = ["missing.x", "1 // 0", "'a' + 1", "1 < 'a'", "5 | length", "missing()", "xs | nonesuch",
          "missing | tojson", "1 in 5", "xs[::0]", "(1", "1 2", "raise_exception('no')"]  # fmt: skip


def test_expressions_and_statements():
    sources = ["{{ " + line + " }}" for line in EXPRESSIONS.strip().splitlines()] + TEMPLATES
    assert assert_same_renderings([(source, VARIABLES) for source in sources]) == len(sources)


def test_faults():
    assert assert_same_renderings([("{{ " + fault + " }}", VARIABLES) for fault in FAULTS]) == 0
