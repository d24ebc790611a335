agent: refunds
config: ../refunds.toml
user:
  id: alice
steps:
- user: 'Refund order 48213: $89.00.'
- calls:
  - tool: refund
    arguments:
      order_id: '48213'
      amount: 89.0
    result: '{"order_id":"48213","status":"refunded","amount":89.0,"refund_id":"R-48213"}'
answer:
  facts:
  - '48213'
  - refunded
  - '89.00'
  - R-48213
  recorded: |-
    Order 48213 was refunded: $89.00, refund R-48213.

    _This answer comes from a rule-based demo model, not from a language model._
