agent: returns
config: ../returns.toml
user:
  id: alice
steps:
- user: Refund order 48213.
- calls:
  - tool: ask_order-lookup
    facts:
    - '48213'
    recorded: Inspect order 48213.
    result: |-
      Order 48213 (Nimbus 900 blender, $89.00) can be refunded.

      _This answer comes from a rule-based demo model, not from a language model._
- calls:
  - tool: ask_refunds
    facts:
    - '48213'
    - '89.00'
    recorded: 'Refund order 48213: $89.00.'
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
