-- Format 1. The step "enter" has applied one item. The row "k" was written at offset 1, and deleted at offset 2.
CREATE TABLE "asyncstreams_ids" (
    id uuid, name text COLLATE "C", expires timestamptz NOT NULL,
    "offset" bigint NOT NULL, timestamp_ms bigint NOT NULL, checksum bigint NOT NULL,
    PRIMARY KEY (id, name)
);
CREATE INDEX ON "asyncstreams_ids" (name, expires);
COMMENT ON TABLE "asyncstreams_ids" IS 'asyncstreams format 1';
CREATE TABLE "asyncstreams_positions" (
    id uuid, name text COLLATE "C", expires timestamptz NOT NULL,
    last uuid, writer uuid, topic text, partition integer, "offset" bigint, timestamp_ms bigint,
    PRIMARY KEY (id, name)
);
CREATE INDEX ON "asyncstreams_positions" (name, expires);
COMMENT ON TABLE "asyncstreams_positions" IS 'asyncstreams format 1';
INSERT INTO asyncstreams_ids VALUES
    ('0123456789abcdef0123456789abcdef', 'enter', '2100-01-01Z', 1, 0, 2212294583),
    ('6920aed3542fc1de205f889cc2455807', '"public"."golden"', '2100-01-01Z', 1, 9, 3249380485),
    ('f5f7a4159c45edfa52b9a7169c9ec662', '"public"."golden"', '2100-01-01Z', 2, 0, 3751981041);
INSERT INTO asyncstreams_positions VALUES (
    'd5940e7586804d433883633cad0860d2', '"public"."golden"', '2100-01-01Z',
    'f5f7a4159c45edfa52b9a7169c9ec662', 'f0ebc31c61313b7071b2a5cc6be9de19', 'in', 0, 2, 0
);
