"""The rules for a reply that is a row of messages, as gpt-oss writes it."""

import json

from afmesh.router.text.grammars.lark import Rules
from afmesh.router.text.grammars.values import arguments
from afmesh.router.text.markup import Channels, Markup


def messages(rules: Rules, markup: Markup, channels: Channels, answer: str | None) -> str:
    """The analysis, and then the final answer or calls. The token that ends the last of them ends the reply."""
    tools, literal = markup.tools, rules.literal
    text = rules.text_without(channels.start, channels.channel, *channels.ends)
    role = literal(f"{channels.start}assistant")
    ended = f"{rules.through(text, channels.ends[:1], text)} {role}"
    boundary = f"{literal(channels.ends[0])} {role}"
    typed = f'(" "? {literal(channels.content_type)} " "? "json" | " json")?'
    body = literal(channels.body)
    commentary = literal(f"{channels.channel}commentary")

    ways = []
    if not tools.required:
        header = "" if markup.continued else f"{literal(f'{channels.channel}final')} {typed if answer else ''} {body}"
        ways.append(f"{header} {answer or text}")
    if tools.functions:
        names = {json.dumps(name): arguments(rules, markup, function) for name, function in tools.functions.items()}
        after_name = rules.rule(f"{typed} {body}")
        before, after = (
            rules.rule(" | ".join(f"{name} {channel} {after_name} {own}" for name, own in names.items()))
            for channel in (commentary, "")
        )
        call = rules.rule(f'" to=functions." {before} | {commentary} " to=functions." {after}')
        talks = answer is None and not tools.required
        if markup.continued:
            lead = ended if talks else boundary
        else:
            lead = f"({commentary} {body} {ended})?" if talks else ""
        ways.append(f"{lead} {call} " + f"({boundary} {call})*" * tools.parallel)
    thinks = markup.reasoning != "none" and not markup.continued
    analysis = f"({literal(f'{channels.channel}analysis')} {body} {ended})?" if thinks else ""
    return f"{analysis} ({' | '.join(ways)})"
