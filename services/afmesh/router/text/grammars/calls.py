"""The rules for a reply that may begin with a thought, and has its calls between markers."""

import re

from afmesh.router.text.arguments import dumps
from afmesh.router.text.grammars.lark import GAP, Rules, regex, spaced
from afmesh.router.text.grammars.values import arguments
from afmesh.router.text.markup import ARGUMENT_KEYS, Markup

FEW_TOOLS = 16  # the lexer can follow so many side by side. Among more, a call's name must come first and decide
_BRACKET = rf"{GAP}\["
_ARGUMENTS = f'"({"|".join(ARGUMENT_KEYS)})"'
_BREAKS = r"/\n{1,2}/?"


def thought_and_calls(rules: Rules, markup: Markup, answer: str | None) -> str:
    tools = markup.tools
    writer = _Writer(rules, markup, after_text=answer is None and not tools.required)
    ways = [] if tools.required else [answer or writer.free_text()]
    ways += [writer.calls()] if tools.functions else []
    return f"{writer.reasoning()} ({' | '.join(ways)})"


class _Writer:
    """`after_text`: the model may talk, and may begin a call in any way that the reply's parser takes for one."""

    def __init__(self, rules: Rules, markup: Markup, after_text: bool) -> None:
        self._rules, self._markup = rules, markup
        self._form, self._tools = markup.format, markup.tools
        self._after_text = after_text
        self._few = len(markup.tools.functions) <= FEW_TOOLS

    def reasoning(self) -> str:
        rules, thought = self._rules, self._form.thought
        if self._markup.reasoning == "none":
            return ""
        rest = f"{rules.through(rules.text_without(thought.closer), [thought.closer])} {_BREAKS}"
        # GLM-4.5 begins its turn with a line break.
        return rest if self._markup.reasoning == "open" else f'("\\n"? {rules.literal(thought.opener)} {rest})?'

    def free_text(self) -> str:
        """Text with no call in it."""
        starts = [*self._form.openers, *self._markup.unopened_starts]
        text = self._rules.text_without(*starts) if starts else r"/\s*[^\s{\[](?s:.*)/"
        if not self._markup.takes_unopened_json:
            return text
        start = r'("type"\s*:\s*"function"\s*,\s*)?"name"'
        if self._few:
            names = "|".join(re.escape(dumps(name)) for name in self._tools.functions)
            start = rf"({start}\s*:\s*({names})\s*,\s*)?{_ARGUMENTS}"
        else:
            start += "|" + _ARGUMENTS
        call = regex(rf"\s*(```(json)?\s*)?(\[\s*)?\{{\s*({start})(?s:.*)")
        return self._rules.rule(f"{text} & ~{call}", "TEXT")

    def calls(self) -> str:
        opener = lead = ""
        if openers := self._form.openers:
            opener = self._rules.literal(openers[0])
            # Before a section of calls a line break is usual. Before other calls it could as well begin an answer.
            breaks = self._form.separator == "\n" and (self._tools.required or self._form.call_markers)
            lead = f"{_BREAKS if breaks else ''} {opener}"
            if self._after_text:
                lead = self._rules.through(self.free_text(), openers)
        if self._form.call_markers:
            return self._marked_calls(lead)
        if self._form.before_name is not None:
            return self._named_calls(lead, opener, self._form.before_name)
        return self._tagged_calls(lead, opener) if self._form.tags else self._json_calls(lead, opener)

    def _more(self, call: str) -> str:
        return f"({call})*" if self._tools.parallel else ""

    def _each_function(self, name_format: str, end: str) -> str:
        """Any function's name, in a pattern that has `{}` for it, and then its arguments."""
        ways = []
        for name, function in self._tools.functions.items():
            pattern = name_format.replace("{}", re.escape(name))
            ways.append(f"{regex(pattern)} {end} {arguments(self._rules, self._markup, function)}")
        return self._rules.rule(" | ".join(ways))

    def _marked_calls(self, lead: str) -> str:
        rules, form, (before, between, after) = self._rules, self._form, self._form.call_markers
        first, literal = form.call_start, rules.literal
        name = r"functions\.{}:[0-9]{1,5}" if form.ids == "named" else "{}"
        named = self._each_function(name, literal(between))
        marker = rules.after_gap if form.tags else literal  # tags stand on lines of their own
        call = rules.rule(f"{literal(before.removeprefix(first))} {named} {marker(after)}")
        begin = f"{lead} {marker(first)}"
        if self._after_text:
            begin = f"({begin} | {rules.through(self.free_text(), [first])})"
        more = self._more(f"{marker(first) if form.tags else literal(form.separator + first)} {call}")
        return f"{begin} {call} {more} {marker(form.closer)}"

    def _named_calls(self, lead: str, opener: str, before_name: str) -> str:
        rules, form = self._rules, self._form
        closer = (rules.after_gap if form.tags else rules.literal)(form.closer)
        call = rules.rule(f"{rules.literal(before_name)} {self._each_function('{}', '')} {closer}")
        return f"{lead} {call} " + self._more(f'"\\n"? {opener} {call}')

    def _tagged_calls(self, lead: str, opener: str) -> str:
        start, named = spaced("<function="), self._each_function("{}>", "")
        call = self._rules.rule(f'{named} {spaced("</function>")} "\\n"? {self._rules.literal(self._form.closer)}')
        begin = f"{lead} {start}"
        if self._after_text:
            begin = f"({begin} | {self._rules.through(self.free_text(), ['<function='])})"
        return f"{begin} {call} " + self._more(f'"\\n" {opener} {start} {call}')

    def _json_calls(self, lead: str, opener: str) -> str:
        form, call = self._form, self._json_call("")
        if not self._after_text:
            first = f"{lead} {self._json_call(_BRACKET) if form.listed else call}"
        else:  # a list or a fence may be missing, or come unasked
            first = self._json_call(f"({GAP}```(json)?)?({_BRACKET})?")
            first = f"{lead}? {first}" if lead else first
        if form.closer:
            closer = f'"\\n"? {self._rules.literal(form.closer)}'
            return f"{first} {closer} " + self._more(f'"\\n" {opener} {call} {closer}')
        more = self._more(f"{spaced(form.separator.strip())} {call}")
        return f"{first} {more} {spaced(re.escape(']')) + '?' * self._after_text if form.listed else ''}"

    def _json_call(self, before: str) -> str:
        """With its name first or last, as models write either. `before` is a pattern."""
        rule, lazy = self._rules.rule, self._rules.lazy
        brace = rule(regex(rf"{before}{GAP}\{{"), "PART")
        kind, colon = rule(spaced('"type"', ":", '"function"', ","), "PART"), rule("/: ?/", "PART")
        comma, name_key, arguments_key = (rule(spaced(part), "PART") for part in (",", '"name"', _ARGUMENTS))
        name_first, name_last = [], []
        for function in self._tools.functions.values():
            name, own = dumps(dumps(function["name"])), arguments(self._rules, self._markup, function)
            if self._few:  # until its arguments begin, it could still be text
                head = lazy(f"{brace} {kind}? {name_key} {colon} {name} {comma} {arguments_key}")
                name_first.append(f"{head} {colon} {own}")
                name_last.append(f"{own} {rule(f'{comma} {name_key} {colon} {name}', 'PART')}")
            else:
                name_first.append(f"{name} {rule(f'{comma} {arguments_key}', 'PART')} {colon} {own}")
        call = rule(" | ".join(name_first))
        if self._few:
            call += f" | {lazy(f'{brace} {arguments_key}')} {colon} {rule(' | '.join(name_last))}"
        else:
            call = f"{lazy(f'{brace} {kind}? {name_key}')} {colon} {call}"
        return rule(f"({call}) {spaced(re.escape('}'))}")
