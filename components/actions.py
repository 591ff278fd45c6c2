"""Lists that the server draws as HTML, with buttons that name an action and its subject."""

from html import escape
from typing import Any

import gradio as gr

# Gradio reuses a row for the next item. A Cancel aimed at the old one must not hit the new.
_SCRIPT = """
const changed = new WeakMap();
new MutationObserver((changes) => {
  for (const { target, oldValue } of changes) {
    if (oldValue !== target.dataset.subject) changed.set(target, performance.now());
  }
}).observe(element, { subtree: true, attributeFilter: ["data-subject"], attributeOldValue: true });
element.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  const { action, subject, question, reveals } = button?.dataset ?? {};
  if (action === "cancel" && performance.now() - changed.get(button) < 400) return;
  if (action && (!question || confirm(question))) trigger("click", { action, subject });
  const reveal = () => document.getElementById(reveals)?.scrollIntoView({ block: "nearest" });
  if (reveals) setTimeout(reveal, 600);  // once the server has filled it
});
"""


def action_list(elem_id: str) -> Any:
    """Its ``click`` has the action."""
    return gr.HTML(elem_id=elem_id, js_on_load=_SCRIPT)


def button(action: str, subject: str, content: str, **attributes: str | bool) -> str:
    """``content`` is markup. An attribute's underscores become dashes, and False leaves it out."""
    named = {"data_action": action, "data_subject": subject} | attributes
    text = " ".join(
        f'{name.strip("_").replace("_", "-")}="{"" if value is True else escape(value)}"'
        for name, value in named.items()
        if value is not False
    )
    return f'<button type="button" {text}>{content}</button>'


def action_of(event: gr.EventData) -> tuple[str, str]:
    return str(getattr(event, "action", "")), str(getattr(event, "subject", ""))
