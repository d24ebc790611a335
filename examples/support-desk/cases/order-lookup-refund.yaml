agent: order-lookup
config: ../order-lookup.toml
user:
  id: alice
steps:
- user: Inspect order 48213.
- calls:
  - tool: inspect_order
    arguments:
      order_id: '48213'
    result: '{"order_id":"48213","item":"Nimbus 900 blender","total":89.0,"refundable":true}'
answer:
  facts:
  - '48213'
  - Nimbus 900 blender
  - '89.00'
  recorded: |-
    Order 48213 (Nimbus 900 blender, $89.00) can be refunded.

    _This answer comes from a rule-based demo model, not from a language model._
