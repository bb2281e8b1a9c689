"""A model's chat template: how it wants its messages, and what it can do. Both are found by trying."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeAlias

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_cp_trainer.data.conversation import Call, Message, Part, Tool, Turn
from hf_cp_trainer.data.json_text import StandIns, dumps

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
MARK = "\ue000"  # a private-use character, which no template holds
ESCAPE = "\ufdd0"  # a noncharacter, which is put inside text that spells a control token
OTHER_TEMPLATE = "Give a template that has it with `--chat-template`, or take it out of the data."
_THINKING = re.compile(r"<think>\n?(.*?)\n?</think>\n*", re.DOTALL)


@dataclass(frozen=True)
class Style:
    """How a template wants a turn that calls tools.

    Attributes:
        arguments_as_text: Whether the arguments are given as JSON, and not as a dict.
        no_text: The content of such a turn if it says nothing.
    """

    arguments_as_text: bool = False
    no_text: str | None = ""


class Openings(NamedTuple):
    """The token that opens the next turn, or else EOS."""

    after_text: str
    after_calls: str


class ChatTemplate:
    """The template of a processor or a tokenizer.

    Attributes:
        added_tokens: Matches the tokenizer's added tokens.
        takes_parts: For each role, whether its content is given as a list of parts.
    """

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        added = sorted(map(str, self.tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self.added_tokens = re.compile("|".join(re.escape(token) for token in added if token.strip()) or "(?!)")
        self.takes_parts: dict[str, bool] = {}
        for role in _PROBES:
            self._find_content_form(role)

    def text(self, turns: list[Turn], tools: list[Tool], asks: bool = False, style: Style | None = None) -> str:
        """Render the turns, with the generation prompt if `asks`. Raises `ValueError` if the template fails."""
        numbers = StandIns()
        turns = [replace(turn, calls=numbers.put_in(turn.calls)) if turn.calls else turn for turn in turns]
        messages = self.messages(turns, style)
        options: dict[str, object] = {"tokenize": False, "add_generation_prompt": asks}
        if tools:
            options["tools"] = tools
        try:
            text = self.processor.apply_chat_template(messages, **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(
                f"the chat template fails on it ({error}). Change the row, or `--chat-template`."
            ) from error
        return numbers.take_out(text).replace(ascii(ESCAPE)[1:-1], ESCAPE)  # as a `repr` or ASCII JSON writes it

    def tried(self, turns: list[Turn], tools: list[Tool], style: Style | None = None) -> str:
        """Render the turns, or return nothing if the template fails."""
        try:
            return self.text(turns, tools, style=style)
        except ValueError:
            return ""

    def messages(self, turns: list[Turn], style: Style | None = None) -> list[Message]:
        """Return the turns as the template takes them."""
        if style is None:
            style = self._style if any(turn.calls for turn in turns) else Style()
        return [self._message(turn, style) for turn in turns]

    def _message(self, turn: Turn, style: Style) -> Message:
        takes_parts = turn.has_media or self.takes_parts[turn.role]
        content: list[Part] | str | None = turn.parts if takes_parts else turn.text
        if turn.calls and not turn.text:
            empty: list[Part] | str = [] if takes_parts else ""
            content = None if style.no_text is None else empty
        message: Message = {"role": turn.role, "content": content}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        message |= turn.result_of
        if turn.calls:
            message["tool_calls"] = [_wrapped(call, style) for call in turn.calls]
        return message

    def with_reasoning_apart(self, turn: Turn) -> Turn:
        """Return the turn with a leading `<think>` block as its reasoning, if the template shows reasoning."""
        if turn.role == "assistant" and not turn.reasoning and (match := _THINKING.match(turn.text)):
            if self.shows_reasoning:
                return replace(turn.with_text(turn.text[match.end() :]), reasoning=match[1])
        return turn

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the template renders the reasoning of a last answer, with text or with calls."""
        answers = (replace(turn, reasoning=MARK) for turn in (_said("assistant", "b"), _calling("f")))
        return any(MARK in self.tried([_said("user", "a"), turn], [], Style()) for turn in answers)

    @cached_property
    def closings(self) -> set[str]:
        """What ends an answer: at the conversation's end, and before another question."""
        last = self._after_answer(_PROBES["assistant"]).strip()
        inner = self._after_answer(_FOLLOWED_ANSWER).strip()
        closings = set()
        if last and inner.startswith(last):
            closings.add(last)
        if self._next_token(last):
            closings |= {self._next_token(last), self._next_token(inner)}
        return closings - {""}

    @cached_property
    def openings(self) -> Openings | None:
        """For a template that closes no answer, as GLM's: what the model must write to end one instead."""
        if self.closings or not self.tried(_FOLLOWED_ANSWER, []):
            return None
        after_text = self._next_token(self._after_answer(_FOLLOWED_ANSWER)) or self.tokenizer.eos_token or ""
        called = self.tried(_PROBES["tool"][:-1], [], Style()).rstrip()
        returned = self.tried(_PROBES["tool"], [], Style()).rstrip()
        after_calls = ""
        if called and returned.startswith(called):
            after_calls = self._next_token(returned[len(called) :])
        return Openings(after_text, after_calls or after_text)

    @cached_property
    def answer_stop_token(self) -> str:
        """The one of `stop_tokens` that ends an answer without tool calls, or nothing."""
        if self.openings:
            return self.openings.after_text.strip()
        return self._closing_token(_PROBES["assistant"])

    @cached_property
    def stop_tokens(self) -> set[str]:
        """The added tokens with which the model learns to end its turn, and at which generation must stop."""
        if self.openings:
            return {token.strip() for token in self.openings if token}
        stops = {self._closing_token(_PROBES["assistant"]), self._token_after_calls()}
        # Some templates close only the last answer with EOS. gpt-oss closes the others as it does its reasoning.
        inner = self._closing_token(_FOLLOWED_ANSWER)
        reasoned = self.tried([_said("user", "a"), replace(_said("assistant", MARK), reasoning=MARK)], [])
        if inner not in reasoned.partition(MARK)[2].rpartition(MARK)[0]:
            stops.add(inner)
        return stops - {""}

    def _after_answer(self, turns: list[Turn]) -> str:
        """Return what the template writes after the marked answer."""
        return self.tried(turns, []).partition(MARK)[2]

    def _closing_token(self, turns: list[Turn]) -> str:
        """Return the last added token of what closes the marked answer, or nothing."""
        after_answer = self._after_answer(turns).lstrip()
        closing = max(filter(after_answer.startswith, self.closings), key=len, default="")
        return self._last_token(closing)

    def _token_after_calls(self) -> str:
        """Return the added token that ends a turn with calls, or nothing if each call or a question has it too."""
        question = _said("user", "a")
        call = _calling("f")
        one_call = self.tried([question, call], [], Style())
        two_calls = self.tried([question, replace(call, calls=call.calls * 2)], [], Style())
        token = self._last_token(one_call)
        is_the_turns_own = two_calls.count(token) <= one_call.count(token) and token not in self.tried([question], [])
        return token if is_the_turns_own and one_call.rstrip().endswith(token) else ""

    def _last_token(self, text: str) -> str:
        tokens = self.added_tokens.findall(text)
        return tokens[-1] if tokens else ""

    def _next_token(self, text: str) -> str:
        """Return the added token that `text` opens with, with the blanks before it."""
        match = self.added_tokens.match(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else ""

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The added tokens that open and close turns. Some tokenizers do not call them special."""
        found = self.added_tokens.findall(self.tried(_FOLLOWED_ANSWER, []))
        return set(found) - {"<think>", "</think>"}

    @cached_property
    def own_tokens(self) -> set[str]:
        """The added tokens that the template writes. Some put a role's token together from pieces."""
        texts = [str(self.processor.chat_template), *(self.tried(turns, [_TOOL]) for turns in _PROBES.values())]
        return {token for text in texts for token in self.added_tokens.findall(text)}

    @cached_property
    def answer_tokens(self) -> set[str]:
        """The added tokens that mark an answer's reasoning and calls."""
        question = [_said("user", "a")]
        answers = [replace(_said("assistant", "b"), reasoning="c"), _calling("f")]
        asked = self.added_tokens.findall(self.tried(question, []))
        found = self.added_tokens.findall("".join(self.tried([*question, answer], []) for answer in answers))
        return (set(found) - set(asked)) | {"<think>", "</think>"}

    def _find_content_form(self, role: str) -> None:
        """Set `takes_parts`: true for a processor and false for a tokenizer, unless only the other form works."""
        usual = self.takes_parts.get("user", self.processor is not self.tokenizer)
        for takes_parts in (usual, not usual):
            self.takes_parts[role] = takes_parts
            text = self.tried(_PROBES[role], [], Style())
            if MARK in text and f'"text": "{MARK}' not in text:
                return
        self.takes_parts[role] = usual

    @cached_property
    def _style(self) -> Style:
        for style in (Style(*choice) for choice in product((False, True), ("", None))):
            text = self.tried([_said("user", "a"), _calling(MARK)], [_TOOL], style)
            if MARK in text and "{'b': 1}" not in text:  # which is no JSON
                return style
        raise ValueError(f"the chat template drops tool calls. {OTHER_TEMPLATE}")


def _wrapped(call: Call, style: Style) -> Call:
    """Return the call as OpenAI writes it."""
    arguments = call["arguments"]
    if style.arguments_as_text:
        arguments = dumps(arguments, ensure_ascii=False)
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": arguments}}


def _said(role: str, text: str) -> Turn:
    return Turn(role).with_text(text)


def _calling(name: str) -> Turn:
    return Turn("assistant", calls=[{"id": "call00001", "name": name, "arguments": {"b": 1}}])


_PARAMETERS = {"type": "object", "properties": {"b": {"type": "integer", "description": "c"}}, "required": ["b"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "g", "parameters": _PARAMETERS}}
_RESULT = replace(_said("tool", MARK), result_of={"tool_call_id": "call00001", "name": "f"})
_PROBES = {  # each holds only its own role and those above it
    "user": [_said("user", MARK)],
    "system": [_said("system", MARK), _said("user", "a")],
    "assistant": [_said("user", "a"), _said("assistant", MARK)],
    "tool": [_said("user", "a"), _calling("f"), _RESULT],
}
_FOLLOWED_ANSWER = [*_PROBES["assistant"], _said("user", "b")]
