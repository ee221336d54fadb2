bevatron_layer(config USES hub serve train)
