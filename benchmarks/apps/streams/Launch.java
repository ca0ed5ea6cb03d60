import java.util.Properties;
import org.apache.kafka.streams.KafkaStreams;

/** What the Kafka Streams apps share. */
final class Launch {
    static void start(KafkaStreams streams) {
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        streams.start();
    }

    static Properties commonConfig() {
        Properties config = new Properties();
        config.put("application.id", setting("GROUP"));
        config.put("bootstrap.servers", setting("BROKERS"));
        config.put("state.dir", "state");
        config.put("commit.interval.ms", 1000);
        config.put("consumer.heartbeat.interval.ms", 500);
        config.put("producer.acks", "all");
        config.put("producer.linger.ms", 20);
        config.put("producer.batch.size", 256 * 1024);
        return config;
    }

    static String setting(String name) {
        return System.getenv("BENCH_" + name);
    }
}
