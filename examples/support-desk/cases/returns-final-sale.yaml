agent: returns
config: ../returns.toml
user:
  id: alice
steps:
- user: Refund order 48215.
- calls:
  - tool: ask_order-lookup
    facts:
    - '48215'
    recorded: Inspect order 48215.
    result: |-
      Order 48215 (Engraved knife, $45.00) cannot be refunded: it was a final sale.

      _This answer comes from a rule-based demo model, not from a language model._
answer:
  facts:
  - '48215'
  - '45.00'
  recorded: |-
    Order 48215 (Engraved knife, $45.00) cannot be refunded: it was a final sale.

    _This answer comes from a rule-based demo model, not from a language model._
