"""The broker: one protocol, implemented on aiokafka and in memory."""
