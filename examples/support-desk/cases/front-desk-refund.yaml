agent: front-desk
config: ../front-desk.toml
user:
  id: alice
steps:
- user: Please refund order 48213.
- calls:
  - tool: ask_returns
    facts:
    - '48213'
    recorded: Refund order 48213.
    result: |-
      Order 48213 was refunded: $89.00, refund R-48213.

      _This answer comes from a rule-based demo model, not from a language model._
answer:
  facts:
  - '48213'
  - '89.00'
  - R-48213
  recorded: |-
    Order 48213 was refunded: $89.00, refund R-48213.

    _This answer comes from a rule-based demo model, not from a language model._
